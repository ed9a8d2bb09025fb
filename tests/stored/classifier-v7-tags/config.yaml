input:
  encoding: utf-8
  errors: strict
  field: null
  plain: false
model:
  dim: 16
  dropout: 0.0
objective:
  name: binary
noise:
  samples: null
train:
  epochs: 30.0
  time: null
  seed: 0
  row_learning_rate: 3.0
  secrets: replace
classifier:
  label: null
  pairs: true
  characters: '4'
runtime:
  threads: 2
