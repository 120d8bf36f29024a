"""Model families, loading and saving, and the encoder stack that replaces theirs."""
