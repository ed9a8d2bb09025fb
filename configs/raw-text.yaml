# Subwords, whatever the text looks like. No word is out of vocabulary.
text:
  tokenizer: bpe
