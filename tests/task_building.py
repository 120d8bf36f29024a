"""Building a task on a tiny checkpoint, and finding the real data sets that some tests read."""

import tempfile
from pathlib import Path

import pytest
from tiny import write_checkpoint

from compression_core.models.source import open_source

REAL_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL_DATA.is_dir(), reason=f"no real data sets in {REAL_DATA}")


def build(script, folder, head=None, labels=(), **options):
    """Return the task that a `compress_*` module builds for a tiny model with that head."""
    source = open_source(write_checkpoint(tempfile.mkdtemp(dir=folder), head=head, labels=labels, layers=1))
    values = {name: str(value) if isinstance(value, Path) else value for name, value in options.items()}
    return script.build_task(script.OPTIONS(output_dir=str(folder / "out"), **values), source)


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path
