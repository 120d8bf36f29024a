"""Which text file of a local data set holds which split. `datasets` finds the files, and never reads them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from compression_core.data.dataset_path import DatasetPath
from compression_core.data.label_lists import LIST_STEMS
from compression_core.data.labels import shown
from compression_core.terminal import warn

SPLIT_NAMES = {
    "train": ("train",),
    "dev": ("validation", "dev", "valid", "val", "validation_matched"),
    "test": ("test",),
}

_TEXT = re.compile(r"\.(csv|tsv|tab|txt|json|jsonl|ndjson|conll\w*|bio|iob2?|bmes)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_PACKED = re.compile(r"\.(parquet|arrow|jsonl?\.(gz|bz2|xz|zst))$", re.IGNORECASE)  # `datasets` reads these exactly
_NOT_DATA = (*LIST_STEMS, "readme", "license", "licence")
_READING_OPTIONS = {"column_names", "names", "header", "skiprows", "usecols", "field", "sample_by"}


def text_splits(folder: Path, subset: str | None) -> dict[str, Path] | None:
    """Return the file of each of the folder's splits that a run uses, or None if they are not text files.

    Raises ValueError where the folder leaves a choice.
    """
    from datasets.data_files import get_data_patterns, sanitize_patterns

    config, class_names = _card(folder, subset)
    base = folder / (config.get("data_dir") or "")
    listed = config.get("data_files")
    patterns = sanitize_patterns(listed) if listed else get_data_patterns(str(base.resolve()))
    found = {str(split): _resolve(base, own) for split, own in patterns.items()}
    used = [next((name for name in names if found.get(name)), None) for names in SPLIT_NAMES.values()]
    splits = {name: found[name] for name in used if name}
    if all(_PACKED.search(path.name) for paths in splits.values() for path in paths):
        if not any(found.values()):
            raise ValueError("it holds no CSV, TSV, JSON, CoNLL, text, Parquet or Arrow file")
        return None
    if ignored := sorted(_READING_OPTIONS & config.keys()):
        warn(f"{folder / 'README.md'}: {', '.join(ignored)} is not used; check the columns with --dry_run")
    files: dict[str, Path] = {}
    for name, paths in splits.items():
        if len(paths) > 1:
            names = shown([str(path.relative_to(base)) for path in paths], 6)
            raise ValueError(f"several files may be its {name} split ({names}); keep one, or join them")
        files[name] = file = DatasetPath(paths[0])
        file.folder, file.class_names = folder, class_names
    return files


def _card(folder: Path, subset: str | None) -> tuple[Mapping[str, Any], dict[str, tuple[str, ...]]]:
    """Return the subset's entry among the card's `configs`, and the class names of its columns."""
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    if not (folder / "README.md").is_file():
        return {}, {}
    card = DatasetCard.load(folder / "README.md").data
    configs, infos = MetadataConfigs.from_dataset_card_data(card), DatasetInfosDict.from_dataset_card_data(card)
    name = subset or configs.get_default_config_name()
    if configs and name not in configs:
        raise ValueError(f"it has the subsets {', '.join(configs)}; name one after it")
    info = infos.get(name or "default")
    features = (info.features if info else None) or {}
    labels = {column: getattr(feature, "feature", feature) for column, feature in features.items()}
    class_names = {column: tuple(label.names) for column, label in labels.items() if hasattr(label, "names")}
    return configs.get(name, {}), class_names


def _resolve(base: Path, patterns: Sequence[str]) -> list[Path]:
    """Return the data files that any of the patterns matches, under the name that the user gave `base`."""
    from datasets.data_files import resolve_pattern

    root, paths = base.resolve(), set()
    for pattern in patterns:
        try:
            matches = resolve_pattern(pattern, str(root))
        except FileNotFoundError:
            continue
        paths |= {base / Path(match.removeprefix("file://")).relative_to(root) for match in matches}
    data = (path for path in paths if _TEXT.search(path.name) or _PACKED.search(path.name))
    return sorted(path for path in data if path.stem.lower() not in _NOT_DATA)
