"""`--dataset`: a hub data set, or a folder laid out like one, as the files of each split."""

from __future__ import annotations

import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from compression_core.data.containers import temporary_file, unpack
from compression_core.data.dataset_path import DatasetPath
from compression_core.data.folders import Contents, folder_contents, split_roles
from compression_core.data.labels import shown
from compression_core.data.store import scratch_folder
from compression_core.errors import InputError
from compression_core.stopwatch import downloading
from compression_core.terminal import say

HUB_SECONDS = 5.0

_LOCAL_REMEDY = "or give local files with --train_file and --dev_file"
_CONVERTED = "refs/convert/parquet"
_CARDS = ("README.md", "dataset_infos.json")

Listing = Mapping[str, Any]


def dataset_files(dataset: str) -> dict[str, list[Path]]:
    """Return the files of each of train, dev and test that exists: the data set's own, or Parquet."""
    name = _name_and_subset(dataset)[0]
    folder = Path(name).expanduser()
    if folder.is_file():
        raise InputError(f"--dataset {name} is a file; give it as --train_file")
    if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"--dataset {name}: no such folder, and not a hub name; check it, {_LOCAL_REMEDY}")
    listing = None if folder.is_dir() else _listing(name)
    with _quiet_datasets() as datasets:
        try:
            if listing:
                return _from_hub(datasets, dataset, listing)
            return _from_folder(datasets, dataset, folder) if folder.is_dir() else _from_cache(datasets, dataset)
        except InputError:
            raise
        except Exception as error:  # `datasets` lets each reader's and transport's own errors through
            cause = " ".join(str(error.__cause__ or error).split())[:400]
            raise InputError(f"--dataset {dataset!r} cannot be loaded: {cause}. Fix that, {_LOCAL_REMEDY}") from None


def _name_and_subset(dataset: str) -> tuple[str, str | None]:
    words = dataset.strip().rsplit(maxsplit=1)
    if len(words) < 2 or Path(dataset).expanduser().exists():  # a folder's name may hold spaces
        return dataset.strip(), None
    return words[0], words[1]


def _from_folder(datasets: Any, dataset: str, folder: Path) -> dict[str, list[Path]]:
    subset = _name_and_subset(dataset)[1]
    if subset and not _declares_subsets(folder) and (folder / subset).is_dir():
        folder, subset = folder / subset, None

    def own(path: Path) -> DatasetPath:
        file = path if isinstance(path, DatasetPath) else DatasetPath(path)
        file.folder = folder
        return file

    if not (saved := _saved_splits(folder)):
        return _files(datasets, dataset, folder_contents(folder, subset), own)
    if subset:
        raise ValueError("it has no such subset")
    return {
        role: [own(_as_parquet(datasets.load_from_disk(str(saved[split])), dataset, split))]
        for role, split in split_roles(saved).items()
    }


def _declares_subsets(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and bool(re.search(rb"^configs:", card.read_bytes(), re.MULTILINE))


def _saved_splits(folder: Path) -> dict[str, Path]:
    """Return the folder of each `Dataset` that `save_to_disk` wrote. One by itself is the training split."""
    if (folder / "state.json").is_file() and any(folder.glob("*.arrow")):
        return {"train": folder}
    if (index := folder / "dataset_dict.json").is_file():
        return {split: folder / split for split in json.loads(index.read_bytes())["splits"]}
    if subsets := sorted(path.parent.name for path in folder.glob("*/dataset_dict.json")):
        raise ValueError(f"it has the subsets {shown(subsets)}; name one after it")
    return {path.parent.name: path.parent for path in sorted(folder.glob("*/state.json"))}


@downloading()
def _from_hub(datasets: Any, dataset: str, listing: Listing) -> dict[str, list[Path]]:
    """Find the splits in a folder of empty files with the hub's names, and fetch only what they need."""
    from huggingface_hub import hf_hub_download

    folder = scratch_folder()
    source = {"repo_type": "dataset", "revision": listing["revision"], "endpoint": _endpoint()}

    def fetch(path: Path) -> DatasetPath:
        name = path.relative_to(folder).as_posix()
        cached = hf_hub_download(listing["id"], name, local_files_only=_is_offline(), **source)
        path.unlink()
        path.symlink_to(Path(cached).resolve())
        file = temporary_file(path.name, f"{listing['id']}/{name}", path)
        file.beside = partial(beside, path)
        return file

    def beside(path: Path, name: str) -> Path:
        found = [other for other in (path.with_name(name), folder / name) if other.is_file()]
        return fetch(found[0]) if found else path.with_name(name)

    for file in map(PurePosixPath, listing["files"]):
        if not file.is_absolute() and ".." not in file.parts:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).touch()
            if str(file) in _CARDS:
                fetch(folder / file)
    return _files(datasets, dataset, folder_contents(folder, _name_and_subset(dataset)[1]), fetch)


def _from_cache(datasets: Any, dataset: str) -> dict[str, list[Path]]:
    """Return what `datasets` itself has cached, unless its CSV or text loader read it. Those misread bare quotes."""
    # PaddleNLP, once imported, puts its own loader in the place of `datasets.load_dataset`.
    splits = datasets.load.load_dataset(*_name_and_subset(dataset))
    if any(rows.info.builder_name in ("csv", "text") for rows in splits.values()):
        raise ValueError("its files are not in the cache; run once without HF_HUB_OFFLINE")
    return {role: [_as_parquet(splits[split], dataset, split)] for role, split in split_roles(splits).items()}


def _files(
    datasets: Any, dataset: str, contents: Contents, fetch: Callable[[Path], DatasetPath]
) -> dict[str, list[Path]]:
    """Return the files for our own readers, each with what the data set says about its labels."""
    found = {}
    for role, split in split_roles(contents.splits).items():
        files = list(map(fetch, contents.splits[split]))
        if len(files) > 1:
            say(f"The {split} split is {len(files):,} files: {shown([file.name for file in files], 6)}")
        if contents.is_arrow:
            shards = [_shard(datasets, os.fspath(file)) for file in files]
            whole = _as_parquet(datasets.concatenate_datasets(shards), dataset, split)
            whole.folder, whole.beside, files = files[0].folder, files[0].with_name, [whole]
        for file in files:
            file.class_names = contents.class_names
        found[role] = [plain for file in files for plain in unpack(file)]
    return found


def _shard(datasets: Any, path: str) -> Any:
    if path.endswith(".arrow"):
        return datasets.Dataset.from_file(path)
    return datasets.Dataset.from_parquet(path, cache_dir=str(scratch_folder()))


def _as_parquet(rows: Any, dataset: str, split: str) -> DatasetPath:
    """Return a temporary Parquet file with a loaded split's rows and class names."""
    path = temporary_file(f"{split}.parquet", f"{dataset} ({split})")
    rows.to_parquet(os.fspath(path), batch_size=10_000)
    return path


@downloading()
def _listing(name: str) -> Listing | None:
    """Return a data set's full name, revision and files. Offline, they are what the hub said last, if anything."""
    from huggingface_hub import constants

    kept = Path(constants.HF_ASSETS_CACHE) / "slimline" / f"{name.replace('/', '--')}.json"
    if _is_offline():
        return json.loads(kept.read_bytes()) if kept.is_file() else None
    info = _ask_hub(name)
    if any(file.rfilename == f"{info.id.split('/')[-1]}.py" for file in info.siblings or ()):
        # `datasets` no longer runs loading scripts, but the hub keeps their output on a branch.
        info = _ask_hub(info.id, _CONVERTED)
    listing = {"id": info.id, "revision": info.sha, "files": [file.rfilename for file in info.siblings or ()]}
    kept.parent.mkdir(parents=True, exist_ok=True)
    kept.write_text(json.dumps(listing))
    return listing


def _is_offline() -> bool:
    settings = (os.environ.get(f"HF_{part}_OFFLINE", "") for part in ("HUB", "DATASETS"))
    return any(setting.lower() in ("1", "true", "yes", "on") for setting in settings)


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT")


def _ask_hub(name: str, revision: str | None = None) -> Any:
    """Return the hub's record of a data set. A thread bounds the wait, as no timeout covers name lookup."""
    from huggingface_hub import HfApi

    outcome: list[Any] = []

    def ask() -> None:
        try:
            outcome.append(HfApi(_endpoint()).dataset_info(name, revision=revision, timeout=HUB_SECONDS))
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
    elif status == 429 or status >= 500:
        cause = f"the hub is busy or down (HTTP {status}). Try again later"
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
