"""A file for each word of `--strategy`, and for fine-tuning, the vocabulary cut and a cascade of named stages."""
