"""The spellings that mean something other than a word."""

START = "<s>"
END = "</s>"
# Tokenizers end a line with this, so that a literal END inside a line is just an unknown word.
LINE_END = "\n"
# Stands for a space in a token, so that no token holds white space.
SPACE = "▁"
