"""`--dataset`: a hub data set, or a folder laid out like one, as one file a split."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from compression_core.data.dataset_path import DatasetPath
from compression_core.data.folders import SPLIT_NAMES, text_splits
from compression_core.data.store import scratch_folder
from compression_core.errors import InputError
from compression_core.terminal import warn

HUB_SECONDS = 5.0

_LOCAL_REMEDY = "or give local files with --train_file and --dev_file"


def dataset_files(dataset: str) -> dict[str, Path]:
    """Return a file for each of train, dev and test that exists: a folder's own text file, or Parquet."""
    name, subset = _name_and_subset(dataset)
    folder = Path(name).expanduser()
    if folder.is_file():
        raise InputError(f"--dataset {name} is a file; give it as --train_file")
    if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"--dataset {name}: no such folder, and not a hub name; check it, {_LOCAL_REMEDY}")
    arguments = _folder_arguments(folder, subset) if folder.is_dir() else _hub_arguments(name, subset)
    local = Path(arguments["path"]) if folder.is_dir() else None
    with _quiet_datasets() as datasets:
        try:
            if local and (local / "dataset_dict.json").is_file():  # from `save_to_disk`
                splits = datasets.load_from_disk(str(local))
            else:  # PaddleNLP, once imported, puts its own loader in the place of `datasets.load_dataset`
                splits = (local and text_splits(local, arguments["name"])) or datasets.load.load_dataset(**arguments)
        except Exception as error:  # `datasets` lets each reader's and transport's own errors through
            cause = " ".join(str(error.__cause__ or error).split())[:400]
            raise InputError(f"--dataset {dataset!r} cannot be loaded: {cause}. Fix that, {_LOCAL_REMEDY}") from None
        files = {}
        for role, names in SPLIT_NAMES.items():
            if found := next((split for split in names if split in splits), None):
                rows = splits[found]
                files[role] = rows if isinstance(rows, Path) else _as_parquet(rows, found, dataset, local)
    if not files.keys() & {"train", "dev"}:
        raise InputError(
            f"--dataset {dataset!r} has no train or validation split, only {', '.join(splits)}; "
            f"choose another subset, {_LOCAL_REMEDY}"
        )
    return files


def _as_parquet(rows: Any, split: str, dataset: str, folder: Path | None) -> Path:
    """Return a temporary Parquet file with a loaded split's rows and class names."""
    path = DatasetPath(scratch_folder() / f"{split}.parquet")
    rows.to_parquet(os.fspath(path), batch_size=10_000)
    path.shown, path.folder = f"{dataset} ({split})", folder
    if rows.info.builder_name in ("csv", "text"):
        warn(
            f"{path}: {len(rows):,} rows were parsed by `datasets`, which can misread bare quotes and files "
            f"without a header; check that count, {_LOCAL_REMEDY}"
        )
    return path


def _name_and_subset(dataset: str) -> tuple[str, str | None]:
    words = dataset.strip().rsplit(maxsplit=1)
    if len(words) < 2 or Path(dataset).expanduser().exists():  # a folder's name may hold spaces
        return dataset.strip(), None
    return words[0], words[1]


def _folder_arguments(folder: Path, subset: str | None) -> dict[str, Any]:
    """Return what `load_dataset` needs for a folder, whose subsets its card or its subfolders give."""
    card = folder / "README.md"
    if not (card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE)):
        subsets = sorted({path.parent.name for path in folder.glob("*/train*")} - {"data", "train"})
        if subset is not None and (folder / subset).is_dir():
            folder, subset = folder / subset, None
        elif subset is not None or len(subsets) > 1:  # `datasets` would mix the subsets
            has = f"has the subsets {', '.join(subsets)}; name one after it" if subsets else "has no subsets"
            raise InputError(f"--dataset {folder} {has}")
    return {"path": str(folder.resolve()), "name": subset, "cache_dir": str(scratch_folder())}


def _hub_arguments(name: str, subset: str | None) -> dict[str, Any]:
    """Return what `load_dataset` needs for a hub name, once the hub has shown that it answers."""
    if any(
        os.environ.get(f"HF_{part}_OFFLINE", "").lower() in ("1", "true", "yes", "on") for part in ("HUB", "DATASETS")
    ):
        return {"path": name, "name": subset}  # only the cache is looked at
    info = _ask_hub(name)
    if any(file.rfilename == f"{info.id.split('/')[-1]}.py" for file in info.siblings or ()):
        # `datasets` no longer runs loading scripts, but the hub keeps their output on a branch.
        return {"path": info.id, "data_dir": subset, "revision": "refs/convert/parquet"}
    return {"path": info.id, "name": subset}


def _ask_hub(name: str) -> Any:
    """Return the hub's record of a data set. A thread bounds the wait, as no timeout covers name lookup."""
    from huggingface_hub import HfApi

    outcome: list[Any] = []

    def ask() -> None:
        try:
            outcome.append(HfApi(os.environ.get("HF_ENDPOINT")).dataset_info(name, timeout=HUB_SECONDS))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(HUB_SECONDS)
    if outcome and not isinstance(outcome[0], Exception):
        return outcome[0]
    status = getattr(getattr(outcome[0], "response", None), "status_code", None) if outcome else None
    if status is None:
        cause = "the hub cannot be reached. Check the connection, set HF_HUB_OFFLINE=1 to use a cached copy"
    else:
        cause = f"the hub refused it (HTTP {status}). Check the name, set HF_TOKEN if it is private"
    raise InputError(f"--dataset {name} is not a local folder, and {cause}, {_LOCAL_REMEDY}")


@contextmanager
def _quiet_datasets() -> Iterator[Any]:
    import datasets

    had_bars, verbosity = datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield datasets
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()
