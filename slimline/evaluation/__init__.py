"""Scoring any runtime's model, and comparing its logits with the original's. Nothing here imports Paddle."""
