# The model that scores fastest: a narrow network beside 4-gram counts. Separate tables for the
# input and the output make up for some of the width.
model:
  narrow: true
  tied: false
  ngrams: 4
