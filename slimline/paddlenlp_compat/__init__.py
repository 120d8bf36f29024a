"""PaddleNLP's compression API: a trainer's model, data and metric, run by our pipeline."""
