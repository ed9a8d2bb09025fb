# A first look at any corpus: the best model that one minute allows.
train:
  time: 60s
