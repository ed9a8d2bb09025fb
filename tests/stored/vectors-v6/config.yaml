input:
  encoding: utf-8
  errors: strict
  field: null
  plain: false
text:
  tokenizer: unicode
  lowercase: false
  normalise: true
  unk: <unk>
  phrases: false
vocabulary:
  min_count: 8
  max_size: null
  file: null
model:
  dim: 8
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
