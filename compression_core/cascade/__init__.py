"""The part of a cascade that a task's script names: its options."""
