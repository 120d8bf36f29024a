"""`--dataset`: which files of a folder, local or on the hub, hold which split."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from compression_core.data.containers import scratch_folder, temporary_file, unpack
from compression_core.data.dataset_path import DatasetPath
from compression_core.data.file_names import holds_data, looks_like_data, named_splits
from compression_core.data.hub import LOCAL_REMEDY, HubFolder, hub_listing
from compression_core.data.labels import shown
from compression_core.errors import InputError
from compression_core.terminal import say, warn

SplitFiles = dict[str, list[Path]]

_SPLIT_NAMES = {
    "train": ("train",),
    "dev": ("validation", "dev", "valid", "val", "validation_matched", "eval", "evaluation"),
    "test": ("test", "eval", "evaluation"),
}
_READING_OPTIONS = {"column_names", "names", "header", "skiprows", "usecols", "field", "sample_by"}
_SHARD_MARKS = re.compile(r"-\d+-of-\d+.*?(?=\.)|[\W_]*(?:part|shard)?[\W_]*\d+|\.(?:gz|bz2|xz|zip)$")


def dataset_files(dataset: str) -> SplitFiles:
    """Return the files of each of train, dev and test that exists: the data set's own, or Parquet."""
    name, subset = dataset.strip(), None
    if len(name.split()) > 1 and not Path(name).expanduser().exists():  # a folder's name may hold spaces
        name, subset = name.rsplit(maxsplit=1)
    folder = Path(name).expanduser()
    if folder.is_file():
        raise InputError(f"--dataset {name} is a file; give it as --train_file")
    if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"--dataset {name}: no such folder, and not a hub name; check it, {LOCAL_REMEDY}")
    listing = None if folder.is_dir() else hub_listing(name)
    with _loading(dataset):
        if listing:
            hub = HubFolder(listing, subset)
            return _from_folder(dataset, hub.path, subset, hub.fetch)
        if folder.is_dir():
            return _from_folder(dataset, folder, subset, DatasetPath)
        return _from_cache(dataset, name, subset)


@contextmanager
def _loading(dataset: str) -> Iterator[None]:
    """Keep `datasets` quiet, and turn any error, of which it lets every kind through, into a message."""
    import datasets

    had_bars, verbosity = datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())[:400]
        raise InputError(f"--dataset {dataset!r} cannot be loaded: {cause}. Fix that, {LOCAL_REMEDY}") from None
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()


def _from_folder(dataset: str, folder: Path, subset: str | None, fetch: Callable[[Path], DatasetPath]) -> SplitFiles:
    """Return the files for our own readers, each with what the data set says about its labels."""
    config, class_names = _read_card(folder, subset)
    if config is None and subset and (folder / subset).is_dir():
        folder, subset = folder / subset, None
        config, own_names = _read_card(folder, None)
        class_names = own_names or class_names
    splits = _saved_splits(folder, subset) or _find_splits(folder, config, subset)
    found = {}
    for role, split in _roles(splits).items():
        files = list(map(fetch, splits[split]))
        if len(files) > 1:
            say(f"The {split} split is {len(files):,} files: {shown([file.name for file in files], 6)}")
        if all(file.suffix in (".parquet", ".arrow") for file in files):
            whole = _as_parquet(list(map(_load_shard, files)), dataset, split)
            whole.beside, files = files[0].with_name, [whole]
        elif ignored := sorted(_READING_OPTIONS.intersection(config or ())):
            warn(f"the card gives {', '.join(ignored)}, which is not used; check the {split} columns with --dry_run")
        for file in files:
            file.class_names, file.folder = class_names, folder
        found[role] = [plain for file in files for plain in unpack(file)]
    return found


def _from_cache(dataset: str, name: str, subset: str | None) -> SplitFiles:
    """Return what `datasets` itself has cached, unless its CSV or text loader read it. Those misread bare quotes."""
    from datasets.load import load_dataset  # PaddleNLP, once imported, replaces `datasets.load_dataset`

    splits = load_dataset(name, subset)
    if any(rows.info.builder_name in ("csv", "text") for rows in splits.values()):
        raise ValueError("its files are not in the cache; run once without HF_HUB_OFFLINE")
    return {role: [_as_parquet([splits[split]], dataset, split)] for role, split in _roles(splits).items()}


def _load_shard(path: Path) -> Any:
    from datasets import Dataset

    if path.suffix == ".arrow":
        return Dataset.from_file(os.fspath(path))
    return Dataset.from_parquet(os.fspath(path), cache_dir=str(scratch_folder()))


def _as_parquet(shards: list[Any], dataset: str, split: str) -> DatasetPath:
    """Return a temporary Parquet file with a loaded split's rows and class names."""
    from datasets import concatenate_datasets

    path = temporary_file(f"{split}.parquet", f"{dataset} ({split})")
    concatenate_datasets(shards).to_parquet(os.fspath(path), batch_size=10_000)
    return path


def _roles(splits: Mapping[str, Any]) -> dict[str, str]:
    """Return which of a data set's splits serves as train, as dev and as test."""
    roles: dict[str, str] = {}
    for role, usual in _SPLIT_NAMES.items():
        if found := [name for name in usual if name in splits and name not in roles.values()]:
            roles[role] = found[0]
    if not roles.keys() & {"train", "dev"}:
        raise ValueError(f"it has no train or validation split, only {', '.join(splits)}")
    return roles


def _read_card(folder: Path, subset: str | None) -> tuple[Mapping[str, Any] | None, dict[str, tuple[str, ...]]]:
    """Return the subset's entry among the card's `configs`, if it has any, and the class names of its columns."""
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    card = folder / "README.md"
    configs: Any = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data) if card.is_file() else {}
    name = subset or (configs.get_default_config_name() if configs else None)
    if configs and name not in configs:
        raise _choose_subset(list(configs))
    infos = DatasetInfosDict.from_directory(str(folder))
    info = infos.get(name or (next(iter(infos)) if len(infos) == 1 else "default"))
    features = (info.features if info else None) or {}
    labels = {column: getattr(feature, "feature", feature) for column, feature in features.items()}
    class_names = {column: tuple(label.names) for column, label in labels.items() if hasattr(label, "names")}
    return configs.get(name), class_names


def _saved_splits(folder: Path, subset: str | None) -> SplitFiles:
    """Return the shards of each `Dataset` that `save_to_disk` wrote, if any. One by itself is the training split."""
    if (folder / "state.json").is_file() and any(folder.glob("*.arrow")):
        states = {"train": folder / "state.json"}
    elif (index := folder / "dataset_dict.json").is_file():
        states = {split: folder / split / "state.json" for split in json.loads(index.read_bytes())["splits"]}
    elif subsets := sorted(path.parent.name for path in folder.glob("*/dataset_dict.json")):
        raise _choose_subset(subsets)
    else:
        states = {path.parent.name: path for path in sorted(folder.glob("*/state.json"))}
    if states and subset:
        raise _choose_subset([])
    return {
        split: [state.with_name(shard["filename"]) for shard in json.loads(state.read_bytes())["_data_files"]]
        for split, state in states.items()
    }


def _find_splits(folder: Path, config: Mapping[str, Any] | None, subset: str | None) -> SplitFiles:
    """Return each split's files, as the card lists them or else by their names, by the rules of `datasets`."""
    from datasets.data_files import get_data_patterns, sanitize_patterns

    base, listed = folder / ((config or {}).get("data_dir") or ""), (config or {}).get("data_files")
    patterns = sanitize_patterns(listed) if listed else get_data_patterns(str(base.resolve()))
    found = {str(split): paths for split, own in patterns.items() if (paths := _resolve(base.resolve(), own))}
    if not found:
        raise ValueError("it holds no CSV, TSV, JSON, CoNLL, text, Excel, Parquet or Arrow file")
    if not listed:
        found = _one_subset(_parted(found), subset if config is None and subset != "default" else None)
    return {split: [base / path for path in paths] for split, paths in found.items()}


def _resolve(base: Path, patterns: Sequence[str]) -> list[Path]:
    """Return the data files that any of the patterns matches, relative to `base`."""
    from datasets.data_files import resolve_pattern

    matches = set()
    for pattern in patterns:
        with suppress(FileNotFoundError):
            matches.update(resolve_pattern(pattern, str(base)))
    paths = (Path(match.removeprefix("file://")).relative_to(base) for match in matches)
    return sorted(path for path in paths if looks_like_data(path.name) and holds_data(path))


def _parted(found: SplitFiles) -> SplitFiles:
    """Return the splits, parted where `datasets` mixes two: `eval` with `test`, and MNLI's mismatched rows."""
    parted: SplitFiles = {}
    for split, paths in found.items():
        for path in paths:
            is_eval = split == "test" and named_splits(str(path)) & {"eval", "test"} == {"eval"}
            ending = "_mismatched" if "_mismatched" in str(path) else ""
            parted.setdefault(("eval" if is_eval else split.removesuffix(ending)) + ending, []).append(path)
    return parted


def _one_subset(found: SplitFiles, subset: str | None) -> SplitFiles:
    """Return the files that have the subset in their paths, if each split's are then parts of one whole."""
    if subset:
        every = [path for paths in found.values() for path in paths]
        word = re.compile(rf"(?<![^\W_]){re.escape(subset)}(?![^\W_])")
        found = {split: own for split, paths in found.items() if (own := [p for p in paths if word.search(str(p))])}
        if not found:
            raise _choose_subset(_subset_folders(every))
    for split in _roles(found).values():
        paths = found[split]
        if folders := _subset_folders(paths):
            raise _choose_subset(folders)
        # Shards differ by a number, or lie in the split's own folder.
        kinds = {p.suffix if named_splits(str(p.parent)) else _SHARD_MARKS.sub("", p.name) for p in paths}
        if len(kinds) > 1 or len({path.parent for path in paths}) > 1:
            raise ValueError(
                f"{shown(list(map(str, paths)))} may be subsets or copies, not parts of one {split} split; "
                "name one after it by a word of its files' names"
            )
    return found


def _subset_folders(paths: Sequence[Path]) -> list[str]:
    """Return the folders at the first level at which the paths part."""
    for level in zip(*(path.parent.parts for path in paths), strict=False):
        if len(names := {name for name in level if not named_splits(name)}) > 1:
            return sorted(names)
    return []


def _choose_subset(names: Sequence[str]) -> ValueError:
    return ValueError(f"it has the subsets {', '.join(names)}; name one after it" if names else "it has no subsets")
