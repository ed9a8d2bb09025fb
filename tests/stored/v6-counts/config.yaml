input:
  encoding: utf-8
  errors: strict
  field: null
  plain: false
text:
  tokenizer: whitespace
  lowercase: false
  normalise: true
  unk: <unk>
  reverse: false
vocabulary:
  min_count: 2
  max_size: null
  file: null
model:
  arch: lstm
  context: line
  dim: 8
  narrow: false
  layers: 1
  span: null
  tied: true
  ngrams: 5
  dropout: 0.0549
  input_dropout: 0.16
  memory: true
objective:
  name: ranking
  noise_ratio: null
  gamma: null
  log_z_penalty: 0.0
noise:
  name: unigram
  samples: 2048
  power: 1.0
  shared: true
train:
  epochs: 5.0
  time: null
  seed: 0
  sequences: 8
  window: 32
  learning_rate: 0.036
  row_learning_rate: 0.0217
  weight_decay: 0.278
  row_weight_decay: 0.461
  activation_penalty: 0.122
  counted_tokens: 4000000000
  repeats: thin
eval:
  oov_penalty: true
runtime:
  device: auto
  precision: auto
  threads: 1
  checkpoint_every: 5m
  tensorboard: false
  cuda_graphs: false
