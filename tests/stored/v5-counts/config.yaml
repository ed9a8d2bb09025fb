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
  dim: 8
  layers: 1
  span: null
  tied: true
  ngrams: 5
  dropout: 0.0
objective:
  name: ranking
  noise_ratio: null
  gamma: null
  log_z_penalty: 0.0
noise:
  name: unigram
  samples: 1024
  power: 1.0
  shared: true
train:
  epochs: 60.0
  time: null
  seed: 0
  sequences: 8
  window: 32
  learning_rate: 0.036
  row_learning_rate: 0.0132
  weight_decay: 0.278
  row_weight_decay: 0.758
  activation_penalty: 0.376
  counted_tokens: 4000000000
  repeats: thin
eval:
  oov_penalty: true
runtime:
  device: auto
  precision: fp32
  threads: 1
  checkpoint_every: 5m
  tensorboard: false
