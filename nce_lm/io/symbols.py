"""The special symbols that cleaning, the tokenizers and the models agree on."""

START = "<s>"
END = "</s>"
# Tokenizers end a line with this, so that a literal END inside a line is just an unknown word.
LINE_END = "\n"
# This stands for a space inside a token, so that no token contains white space.
SPACE_MARK = "▁"
