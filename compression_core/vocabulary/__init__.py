"""Cutting a model's vocabulary to a corpus. Only `uncut.py` imports Paddle."""
