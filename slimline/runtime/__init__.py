"""Running and timing a saved ONNX model. Nothing here imports Paddle."""
