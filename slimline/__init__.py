"""Slimline."""
