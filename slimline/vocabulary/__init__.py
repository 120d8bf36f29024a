"""Vocabulary pruning: cutting a model's tokenizer and embedding matrix to a corpus, with NumPy alone."""
