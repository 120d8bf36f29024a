"""Reading a run's splits as bare tables, with no task."""

from compression_core.data.splits import locate_files, read_splits
from compression_core.data.tables import read_table
from compression_core.options import Options
from compression_core.task import Split
from slimline.arguments import make_options


def splits_for(**values):
    options = make_options(Options, {"output_dir": "out", **values})
    return read_splits(
        options, locate_files(options), lambda path: Split(str(path), [row for _, row in read_table(path)])
    )


def texts(split):
    return [row["text"] for row in split.rows]


def write(path, count):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("text,label\n" + "".join(f"{path.stem} {n},{n % 2}\n" for n in range(count)))
    return path
