# The Penn Treebank as the literature reports it: histories run over line ends, all 10,000 words
# are known, and no text is replaced as a secret.
vocabulary:
  min_count: 1
model:
  context: stream
  dim: 320
train:
  epochs: 22
  secrets: keep
