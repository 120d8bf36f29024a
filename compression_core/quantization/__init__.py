"""INT8 matmuls and embedding matrices. Start at `spec.py`, then `ptq.py`."""
