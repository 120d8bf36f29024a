"""Comparing saved models with each other and with what other tools make of the original."""
