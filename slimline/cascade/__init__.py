"""Cascades: complete classifiers of rising size, of which a row meets only as many as it needs."""
