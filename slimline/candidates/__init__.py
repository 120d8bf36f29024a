"""Candidates: the models that a run has saved, checked and scored."""
