"""INT8 products and embedding tables."""
