input:
  encoding: utf-8
  errors: strict
  field: null
text:
  tokenizer: words
  lowercase: false
  unk: <unk>
vocabulary:
  min_count: 8
  max_size: null
  file: null
model:
  dim: 20
noise:
  name: unigram
  samples: 5
  power: 0.75
train:
  epochs: 30.0
  time: null
  seed: 0
  row_learning_rate: 0.05
vectors:
  arch: skipgram
  objective: binary
  window: 5
  subsample: 0.652
  subwords: '3'
  weight_decay: 0.0158
  context_weight: 0.0
  draws: 32
  step_tokens: 138
runtime:
  device: auto
  threads: 1
  checkpoint_every: 5m
  tensorboard: false
