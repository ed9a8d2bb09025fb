# For scoring speed: a narrow network, whose two tables make up for that, beside 4-grams.
model:
  narrow: true
  tied: false
  ngrams: 4
