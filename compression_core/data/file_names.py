"""What a file's name says: whether it holds examples, and of which split."""

from __future__ import annotations

import re
from pathlib import PurePath

from compression_core.data.label_lists import LIST_STEMS

COMPRESSED = (".gz", ".bz2", ".xz")

_DATA = re.compile(
    r"\.(csv|tsv|tab|txt|json|jsonl|ndjson|conll\w*|bio|iob2?|bmes|in|xls[xmb]?|ods|parquet|arrow|zip)"
    r"(\.(gz|bz2|xz|zip|zst))?$",
    re.IGNORECASE,
)
_NOT_DATA = (*LIST_STEMS, "readme", "license", "licence", "thumbs", "desktop", "_success")
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val|eval)(?:ing|id|idation|uation|elopment|set|data)?(?![a-z])")


def holds_data(path: PurePath) -> bool:
    """Tell a file of examples from what comes with one, such as a README or what macOS and Excel leave."""
    is_junk = "__MACOSX" in path.parts or path.name.startswith((".", "~$"))
    return not is_junk and path.stem.lower() not in _NOT_DATA


def looks_like_data(name: str) -> bool:
    """Tell whether a name ends as those of the formats that are read."""
    return _DATA.search(name) is not None


def named_splits(name: str) -> frozenset[str]:
    """Return which of train, dev, val, eval and test a name has as a word."""
    return frozenset(_SPLIT.findall(re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
