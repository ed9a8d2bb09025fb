text:
  tokenizer: whitespace
  lowercase: false
  normalise: true
  unk: <unk>
  reverse: false
eval:
  oov_penalty: true
