# For text that has not been tokenised, in any language. No word is out of vocabulary.
text:
  tokenizer: bpe
