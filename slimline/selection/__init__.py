"""The end of a run: timing the candidates, selecting one, and writing `best/` and the reports."""
