"""Quantising a Paddle inference graph whose source is not at hand."""
