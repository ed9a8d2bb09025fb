input:
  encoding: utf-8
  errors: strict
  field: null
text:
  tokenizer: whitespace
  lowercase: false
  unk: <unk>
vocabulary:
  min_count: 2
  max_size: null
  file: null
model:
  arch: lstm
  context: line
  dim: 4
  layers: 2
  dropout: 0.0406
objective:
  name: ranking
noise:
  name: unigram
  samples: 512
  power: 1.0
train:
  epochs: 10.0
  time: null
  seed: 0
  sequences: 8
  window: 32
  learning_rate: 0.0509
  row_learning_rate: 0.0189
  weight_decay: 0.196
  row_weight_decay: 0.529
  activation_penalty: 0.05
eval:
  oov_penalty: true
runtime:
  device: auto
  precision: auto
  threads: null
