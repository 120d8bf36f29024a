"""Paddle inference graphs, ONNX graphs, and the checks on both."""
