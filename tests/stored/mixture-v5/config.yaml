text:
  tokenizer: whitespace
  lowercase: false
  unk: <unk>
  reverse: false
eval:
  oov_penalty: true
