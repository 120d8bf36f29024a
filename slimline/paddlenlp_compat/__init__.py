"""PaddleNLP's compression API: a trainer's live model, data and score, run by our pipeline."""
