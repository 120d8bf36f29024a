"""Cutting a model's vocabulary to a corpus, with NumPy alone."""
