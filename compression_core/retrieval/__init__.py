"""What the ranking tasks share: corpora, queries and judgements, BM25, and the metrics. Start at `collection.py`."""
