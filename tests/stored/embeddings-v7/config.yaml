input:
  encoding: utf-8
  errors: strict
  field: a
  plain: false
model:
  dim: 8
train:
  epochs: 40.0
  time: null
  seed: 0
  row_learning_rate: 0.5
  secrets: replace
embeddings:
  teacher: null
  paired_with: b
runtime:
  device: auto
  precision: auto
  threads: 2
  checkpoint_every: 5m
