# The Penn Treebank as the literature reports it: a running context, all 10,000 words, and no edits.
vocabulary:
  min_count: 1
model:
  context: stream
  dim: 320
train:
  epochs: 22
  secrets: keep
