"""The output folder: atomic writes, the manifest, and resuming."""
