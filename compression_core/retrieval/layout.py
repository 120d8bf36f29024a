"""Which files hold a corpus, its queries and their judgements."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from compression_core.data.file_names import looks_like_data
from compression_core.data.files import find_files
from compression_core.errors import InputError
from compression_core.retrieval.options import RetrievalOptions

_SPLITS = {"train": ("train",), "dev": ("dev", "validation", "valid", "val"), "test": ("test",)}


@dataclass(frozen=True)
class Layout:
    corpus: Sequence[Path]
    queries: Sequence[Path] = ()
    qrels: Mapping[str, Sequence[Path]] = field(default_factory=dict)  # by split

    @classmethod
    def of(cls, options: RetrievalOptions) -> Layout:
        if options.dataset:
            return cls.of_folder(Path(options.dataset).expanduser())
        given = options.corpus_file, options.queries_file, options.qrels_file
        corpus, queries, qrels = (find_files([names] if isinstance(names, str) else names or ()) for names in given)
        return cls(corpus, queries, {"train": qrels} if qrels else {})

    @classmethod
    def of_folder(cls, folder: Path) -> Layout:
        if not (corpus := _named(folder, "corpus")):
            raise InputError(
                f"{folder} is not a folder with a corpus.jsonl, as in BEIR's layout; name one, or give --corpus_file"
            )
        qrels = {split: files for split, stems in _SPLITS.items() if (files := _named(folder / "qrels", *stems))}
        if not qrels and any(looks_like_data(path.name) for path in folder.glob("qrels/*")):
            raise InputError(f"{folder / 'qrels'} has no train.tsv, dev.tsv or test.tsv; name its files so")
        if qrels and not _named(folder, "queries"):
            raise InputError(f"{folder} has qrels but no queries.jsonl; add it")
        return cls(corpus, _named(folder, "queries"), qrels)

    @classmethod
    def around(cls, path: Path) -> Layout | None:
        """Return the layout for scoring on a file of BEIR's: one of its qrels, or queries with a corpus beside them."""
        folder = Path(os.fspath(path)).absolute().parent
        if folder.name == "qrels":
            whole = cls.of_folder(folder.parent)
            return cls(whole.corpus, whole.queries, {"dev": [path]})
        return cls(corpus, [path]) if (corpus := _named(folder, "corpus")) else None


def _named(folder: Path, *stems: str) -> list[Path]:
    """Return the file with the first of these stems, in any format, unpacked."""
    for stem in stems:
        if len(paths := sorted(p for p in folder.glob(f"{stem}.*") if looks_like_data(p.name))) > 1:
            raise InputError(f"{folder} has both {paths[0].name} and {paths[1].name}; keep one of them")
        if paths:
            return find_files([str(paths[0])])
    return []
