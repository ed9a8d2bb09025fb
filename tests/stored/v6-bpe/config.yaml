input:
  encoding: utf-8
  errors: strict
  field: null
  plain: false
text:
  tokenizer: bpe
  lowercase: false
  normalise: true
  unk: <unk>
  reverse: false
vocabulary:
  min_count: 2
  max_size: 300
  file: null
model:
  arch: lstm
  context: line
  dim: 4
  narrow: false
  layers: 1
  span: null
  tied: true
  ngrams: 3
  dropout: 0.0166
  input_dropout: 0.0486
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
  epochs: 4.0
  time: null
  seed: 0
  sequences: 8
  window: 16
  learning_rate: 0.0509
  row_learning_rate: 0.0227
  weight_decay: 0.196
  row_weight_decay: 0.441
  activation_penalty: 0.037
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
  cuda_graphs: false
