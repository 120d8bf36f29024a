"""Reading the files that tasks share. Nothing here imports Paddle."""
