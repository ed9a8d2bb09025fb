# For scoring speed: a network one vector wide, whose two tables make up for that, beside 4-grams.
model:
  dim: 16
  tied: false
  ngrams: 4
