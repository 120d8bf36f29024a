"""Removing heads and FFN neurons."""
