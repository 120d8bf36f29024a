"""Cascades: complete classifiers of rising size. A row exits at the first that is confident enough."""
