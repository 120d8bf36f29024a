"""The one training loop, with its schedules, its optimizer and its data parallelism."""
