"""Model families, loading and saving, and our encoder, which runs them all."""
