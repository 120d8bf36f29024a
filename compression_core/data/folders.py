"""Which files of a data set's folder hold which split. `datasets` finds the files, and does not read them here."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compression_core.data.file_names import holds_data, looks_like_data, named_splits
from compression_core.data.labels import shown
from compression_core.terminal import warn

SPLIT_NAMES = {
    "train": ("train",),
    "dev": ("validation", "dev", "valid", "val", "validation_matched", "eval", "evaluation"),
    "test": ("test", "eval", "evaluation"),
}

_READING_OPTIONS = {"column_names", "names", "header", "skiprows", "usecols", "field", "sample_by"}
_SHARD_MARKS = re.compile(r"-\d+-of-\d+.*?(?=\.)|[\W_]*(?:part|shard)?[\W_]*\d+|\.(?:gz|bz2|xz|zip)$")


@dataclass(frozen=True)
class Contents:
    """What a folder holds of one subset."""

    splits: Mapping[str, Sequence[Path]]  # by the data set's own names; those that a run uses
    class_names: Mapping[str, tuple[str, ...]]

    @property
    def is_arrow(self) -> bool:
        """Whether the files are Parquet or Arrow, which `datasets` reads exactly."""
        return all(path.suffix in (".parquet", ".arrow") for paths in self.splits.values() for path in paths)


def split_roles(names: Collection[str]) -> dict[str, str]:
    """Return which of a data set's splits serves as train, as dev and as test. Raises ValueError if none do."""
    roles: dict[str, str] = {}
    for role, usual in SPLIT_NAMES.items():
        if found := [name for name in usual if name in names and name not in roles.values()]:
            roles[role] = found[0]
    if not roles.keys() & {"train", "dev"}:
        raise ValueError(f"it has no train or validation split, only {', '.join(names)}")
    return roles


def folder_contents(folder: Path, subset: str | None) -> Contents:
    """Return the files of the splits that a run uses. Raises ValueError where the folder leaves a choice."""
    from datasets.data_files import get_data_patterns, sanitize_patterns

    config, class_names = _card(folder, subset)
    base = folder / ((config or {}).get("data_dir") or "")
    if config is None and subset and (base / subset).is_dir():
        base, subset = base / subset, None
    config, subset = config or {}, subset if config is None and subset != "default" else None
    listed = config.get("data_files")
    patterns = sanitize_patterns(listed) if listed else get_data_patterns(str(base.resolve()))
    found = {str(split): paths for split, own in patterns.items() if (paths := _resolve(base, own))}
    if not found:
        raise ValueError("it holds no CSV, TSV, JSON, CoNLL, text, Excel, Parquet or Arrow file")
    if not listed:
        found = _one_subset(_parted(found), subset)
    splits = {split: [base / path for path in found[split]] for split in split_roles(found).values()}
    contents = Contents(splits, class_names)
    if not contents.is_arrow and (ignored := sorted(_READING_OPTIONS & config.keys())):
        warn(f"the data set's card gives {', '.join(ignored)}, which is not used; check the columns with --dry_run")
    return contents


def _parted(found: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """Return the splits, parted where `datasets` mixes two: `eval` with `test`, and MNLI's mismatched rows."""
    parted: dict[str, list[Path]] = {}
    for split, paths in found.items():
        for path in paths:
            is_eval = split == "test" and named_splits(str(path)) & {"eval", "test"} == {"eval"}
            ending = "_mismatched" if "_mismatched" in str(path) else ""
            parted.setdefault(("eval" if is_eval else split.removesuffix(ending)) + ending, []).append(path)
    return parted


def _one_subset(found: dict[str, list[Path]], subset: str | None) -> dict[str, list[Path]]:
    """Return the files that have the subset in their paths, if each split's are then parts of one whole."""
    every = [path for paths in found.values() for path in paths]
    if subset:
        word = re.compile(rf"(?<![^\W_]){re.escape(subset)}(?![^\W_])")
        found = {split: own for split, paths in found.items() if (own := [p for p in paths if word.search(str(p))])}
    if not found:
        folders = _subset_folders(every)
        raise ValueError(f"it has the subsets {shown(folders)}; name one after it" if folders else "it has no subsets")
    for split in split_roles(found).values():
        paths = found[split]
        if len(folders := _subset_folders(paths)) > 1:
            raise ValueError(f"it has the subsets {shown(folders)}; name one after it")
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


def _card(folder: Path, subset: str | None) -> tuple[Mapping[str, Any] | None, dict[str, tuple[str, ...]]]:
    """Return the subset's entry among the card's `configs`, if it has any, and the class names of its columns."""
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    card = folder / "README.md"
    configs: Any = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data) if card.is_file() else {}
    name = subset or (configs.get_default_config_name() if configs else None)
    if configs and name not in configs:
        raise ValueError(f"it has the subsets {', '.join(configs)}; name one after it")
    infos = DatasetInfosDict.from_directory(str(folder))
    info = infos.get(name or (next(iter(infos)) if len(infos) == 1 else "default"))
    features = (info.features if info else None) or {}
    labels = {column: getattr(feature, "feature", feature) for column, feature in features.items()}
    class_names = {column: tuple(label.names) for column, label in labels.items() if hasattr(label, "names")}
    return configs.get(name), class_names


def _resolve(base: Path, patterns: Sequence[str]) -> list[Path]:
    """Return the data files that any of the patterns matches, relative to `base`."""
    from datasets.data_files import resolve_pattern

    root, paths = base.resolve(), set()
    for pattern in patterns:
        try:
            matches = resolve_pattern(pattern, str(root))
        except FileNotFoundError:
            continue
        paths |= {Path(match.removeprefix("file://")).relative_to(root) for match in matches}
    return sorted(path for path in paths if looks_like_data(path.name) and holds_data(path))
