"""The ids of the special tokens, which every model and tokenizer shares."""

PAD, UNKNOWN, START, END = range(4)
