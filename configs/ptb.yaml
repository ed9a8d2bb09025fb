# The Penn Treebank as the literature reports it: a running context, and all 10,000 words.
vocabulary:
  min_count: 1
model:
  context: stream
  dim: 320
train:
  epochs: 22
