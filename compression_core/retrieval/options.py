"""The data options of a task that ranks a corpus."""

from __future__ import annotations

from dataclasses import dataclass

from compression_core.errors import InputError
from compression_core.options import Options, option

CORPUS_SIZE = 20_000


@dataclass(frozen=True)
class RetrievalOptions(Options):
    dataset: str | None = option(None, "a folder in BEIR's layout: corpus.jsonl, queries.jsonl and qrels/")
    corpus_file: str | tuple[str, ...] | None = option(None, "the passages: one or more files, or glob patterns")
    queries_file: str | tuple[str, ...] | None = option(None, "the queries; without any, they are made from passages")
    qrels_file: str | tuple[str, ...] | None = option(None, "judgements of those queries, as BEIR or TREC has them")
    text_columns: tuple[str, ...] = option((), "the passages' text column, or their title's and their text's")
    query_column: str | None = option(None, "the queries' text column, by name or number from 1")
    max_corpus_size: int | None = option(
        None, f"take a seeded sample of the passages, besides the judged ones; unset, {CORPUS_SIZE:,}", least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.do_train:
            raise InputError("--do_train would change the scores that you rely on; fine-tune the model beforehand")
        given = [name for name in ("corpus_file", "queries_file", "qrels_file") if getattr(self, name)]
        if self.dataset and given:
            raise InputError(f"--dataset and --{given[0]} both name the data; give one of them")
        for name, needed in ("queries_file", "corpus_file"), ("qrels_file", "queries_file"):
            if name in given and needed not in given:
                raise InputError(f"--{name} needs --{needed}; give that too")

    @property
    def has_corpus(self) -> bool:
        return bool(self.dataset or self.corpus_file)
