"""What a run refuses, or warns of, before it does any work."""
