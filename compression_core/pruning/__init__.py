"""Structured pruning of heads, FFN neurons and tokens. Start at `pruner.py`, or at `importance.py` for DynaBERT."""
