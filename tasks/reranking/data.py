"""A reranker's splits: from rows of a query with its candidates, or from a corpus, in which BM25 finds them."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from compression_core.data.splits import locate_files
from compression_core.errors import InputError
from compression_core.retrieval.bm25 import top_passages
from compression_core.retrieval.collection import (
    Collection,
    Query,
    character_limit,
    hold_out,
    read_collection,
    read_for_scoring,
    sample,
    training_queries,
)
from compression_core.retrieval.layout import Layout
from compression_core.retrieval.options import CORPUS_SIZE
from compression_core.retrieval.synthetic import synthetic_queries
from compression_core.task import Row, Split, Splits
from compression_core.terminal import say

from .candidates import Candidates, read_candidates, read_grouped

TRAINING_QUERIES = 1000, 2000  # the least, which synthetic ones make up, and the most
NEGATIVES, LISTS_A_QUERY = 3, 6  # a step has room for few pairs, so each list is short and the next has others


def read_data(options: Any, settings: Mapping[str, Any]) -> Splits:
    """Training rows are single pairs without labels, so that a small sample of them has many queries.

    Judged training queries also give the supervised rows.
    """
    chance = random.Random(options.seed)
    if options.has_corpus and options.data_names:
        raise InputError(f"--{next(iter(options.data_names))} has its own candidates, so it needs no corpus; give one")
    if not (options.has_corpus or options.data_names):
        raise InputError("there is no data to work on; give --dataset, --corpus_file, or --train_file with candidates")
    for name in ("label_column",) if options.has_corpus else ("top_k", "max_corpus_size"):
        if name in options.changed:
            raise InputError(
                f"--{name} is not for {'a corpus' if options.has_corpus else 'given candidates'}; leave it out"
            )
    queries, sources = (_from_corpus if options.has_corpus else _from_files)(options, settings, chance)
    scored = {split: _split(sources[split], queries[split]) for split in queries.keys() - {"train"}}
    unseen = training_queries(queries)
    pairs = [{"query": q.text, "candidates": {id_: text}} for q in unseen for id_, text in q.candidates.items()]
    train = Split(sources["train"], pairs, labelled=False).sample(options.max_train_samples, options.seed)
    lists = [row for query in unseen for row in _lists(query, chance)] if scored["dev"].labelled else []
    supervised = Split(train.source, lists).sample(options.max_train_samples, options.seed) if lists else None
    return Splits(train, scored["dev"], scored.get("test"), supervised)


def read_split(
    path: Path,
    settings: Mapping[str, Any],
    *,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    labels: bool = True,
) -> Split:
    """Return rows with their candidates as they stand or, to be scored, by query. BEIR's files get BM25's."""
    cut = character_limit(settings["max_seq_length"], settings["truncation_side"])
    if not labels:
        return _split(str(path), list(read_candidates(path, cut, text_columns, with_labels=False)))
    if layout := Layout.around(path):
        collection = read_for_scoring(layout, CORPUS_SIZE, cut, text_columns)
        return _split(str(path), _with_candidates(collection, collection.queries["dev"], settings["top_k"]))
    return _split(str(path), read_grouped([path], cut, text_columns, None, label_column, None))


def row_from_text(parts: Sequence[str], _: Mapping[str, Any]) -> Row:
    if len(parts) < 2:
        raise InputError('--text takes a query and then its passages, as in --text "Who?" "One passage." "Another."')
    return {"query": parts[0], "candidates": {str(index): text for index, text in enumerate(parts[1:])}}


def _lists(query: Candidates, chance: random.Random) -> Iterator[Row]:
    """Yield rows of a relevant candidate and then some less relevant ones, drawn more often from the early ranks."""
    gains = {id_: (query.judgements or {}).get(id_, 0) for id_ in query.candidates}
    lowest = max(min(gains.values(), default=0), 0)
    positives = [id_ for id_, gain in gains.items() if gain > lowest]
    for positive in chance.choices(positives, k=LISTS_A_QUERY) if positives else ():
        worse = [id_ for id_, gain in gains.items() if gain < gains[positive]]
        drawn = sorted((chance.random() * math.sqrt(rank), id_) for rank, id_ in enumerate(worse, 1))
        ids = positive, *(id_ for _, id_ in drawn[:NEGATIVES])
        yield {"query": query.text, "candidates": {id_: query.candidates[id_] for id_ in ids}, "positive": positive}


def _from_corpus(
    options: Any, settings: Mapping[str, Any], chance: random.Random
) -> tuple[dict[str, list[Candidates]], dict[str, str]]:
    collection, (least, most) = read_collection(options, settings["truncation_side"]), TRAINING_QUERIES
    real = sample(collection.queries["train"], most, chance)
    lengths = [query.text for query in collection.queries["dev"]]
    made = synthetic_queries(collection.passages, max(least - len(real), 0), lengths, chance)
    queries = collection.queries | {"train": real + [Query("", text) for text, _ in made]}
    say(f"BM25 finds {min(options.top_k, len(collection.passages))} candidates for each query.")
    found = iter(_with_candidates(collection, [query for each in queries.values() for query in each], options.top_k))
    return {split: [next(found) for _ in each] for split, each in queries.items()}, collection.sources


def _from_files(
    options: Any, settings: Mapping[str, Any], chance: random.Random
) -> tuple[dict[str, list[Candidates]], dict[str, str]]:
    files, cut = locate_files(options), character_limit(settings["max_seq_length"], settings["truncation_side"])
    queries, sources = dict[str, list[Candidates]](train=[]), {"train": "no training file"}
    for split, paths in {"train": files.train_files, "dev": files.dev_files, "test": files.test_files}.items():
        if paths:
            columns = options.text_columns, options.query_column, options.label_column
            queries[split], sources[split] = read_grouped(paths, cut, *columns, options.seed), str(paths[0])
    if "dev" not in queries:
        queries["train"], queries["dev"] = hold_out(queries["train"], chance)
        sources["dev"] = f"{sources['train']} (held out)"
        say(f"There is no dev file, so {len(queries['dev']):,} queries are held out for scoring.")
    if (lacking := TRAINING_QUERIES[0] - len(queries["train"])) > 0:
        queries["train"] += _made_up([*queries["train"], *queries["dev"]], lacking, chance)
    for split in queries.keys() - {"train"}:
        queries[split] = sample(queries[split], options.max_eval_samples, random.Random(options.seed))
    return queries, sources


def _made_up(queries: Sequence[Candidates], count: int, chance: random.Random) -> list[Candidates]:
    """Return synthetic queries, each with the candidates among which its passage stood."""
    passages = {f"{row}:{id_}": text for row, query in enumerate(queries) for id_, text in query.candidates.items()}
    made = synthetic_queries(passages, count, [query.text for query in queries], chance)
    return [replace(queries[int(id_.partition(":")[0])], text=text, judgements=None) for text, id_ in made]


def _with_candidates(collection: Collection, queries: Sequence[Query], count: int) -> list[Candidates]:
    rankings = top_passages(collection.passages, [query.text for query in queries], count)
    return [
        Candidates(query.id, query.text, query.judgements, {id_: collection.passages[id_] for id_ in ranking})
        for query, ranking in zip(queries, rankings, strict=True)
    ]


def _split(source: str, queries: Sequence[Candidates]) -> Split:
    """Where only some queries are judged, those are the ones to score."""
    if (judged := [query for query in queries if query.judgements is not None]) and len(judged) < len(queries):
        say(f"{source}: {len(queries) - len(judged):,} of {len(queries):,} queries have no label, and are not scored.")
    rows = [query.row | {"query": query.text, "candidates": query.candidates} for query in judged or queries]
    return Split(source, rows, labelled=bool(judged))
