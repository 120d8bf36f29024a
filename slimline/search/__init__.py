"""`auto`: the search for the fastest model that meets the floor, within a time budget. Start at `auto.py`."""
