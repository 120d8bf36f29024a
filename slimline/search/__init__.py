"""`auto`: the search for the fastest model within the floor and the time."""
