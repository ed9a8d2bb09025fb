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
  arch: gru
  context: line
  dim: 8
  layers: 1
  span: null
  tied: false
  dropout: 0.105
objective:
  name: ranking
  noise_ratio: null
  gamma: null
  log_z_penalty: 0.0
noise:
  name: batch
  samples: null
  power: 1.0
  shared: true
train:
  epochs: 10.0
  time: null
  seed: 0
  sequences: 8
  window: 32
  learning_rate: 0.036
  row_learning_rate: 0.0189
  weight_decay: 0.278
  row_weight_decay: 0.529
  activation_penalty: 0.13
eval:
  oov_penalty: true
runtime:
  device: auto
  precision: auto
  threads: 2
