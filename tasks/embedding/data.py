"""An embedder's splits: queries to score against a corpus, and text to fit on."""

from __future__ import annotations

import itertools
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compression_core.data.tables import read_table
from compression_core.errors import InputError
from compression_core.retrieval.bm25 import top_passages
from compression_core.retrieval.collection import (
    Collection,
    Query,
    character_limit,
    read_collection,
    read_for_scoring,
    training_queries,
)
from compression_core.retrieval.files import PASSAGE_NAMES, QUERY_NAMES, joined_text, text_columns
from compression_core.retrieval.layout import Layout
from compression_core.retrieval.synthetic import synthetic_queries
from compression_core.task import Row, Split, Splits
from compression_core.terminal import say

if TYPE_CHECKING:
    from compression_core.models.source import Source

INDEX_SHARE = 0.17  # of the time budget, for the original to encode the passages that are searched
RELEVANT_SHARE = 2 / 3  # the most of those that may be relevant to a scored query
LEAST_PASSAGES, LEAST_QUERIES, TOOL_PASSAGES = 200, 50, 5000
SPANS_A_PASSAGE, MOST_SPANS = 10, 40_000
REAL_TO_SYNTHETIC = 0.5  # the least ratio of training queries, reached by repeating each real one up to so many times
MOST_REPEATS = 10
PASSAGE_SHARE = 0.15  # of the rows, and about a third of the tokens, for a model that encodes passages
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def read_data(options: Any, settings: Mapping[str, Any], source: Source) -> Splits:
    collection, chance = read_collection(options, settings["truncation_side"]), random.Random(options.seed)
    scored, ids = _within(collection, options.max_corpus_size or _affordable(collection, options, source), chance)
    # The scored queries' relevant passages are always searched, so they must not be learnt more often than others are.
    seen = len(ids) / collection.corpus_size
    relevant = sorted({id_ for queries in scored.values() for query in queries for id_ in query.relevant})
    held = {id_ for id_ in relevant if chance.random() >= seen}
    held = held if len(held) < 0.9 * len(collection.passages) else set()
    free = {id_: text for id_, text in collection.passages.items() if id_ not in held}
    ids.sort(key=free.__contains__)
    corpus, taken = _corpus(collection, ids, settings), {query.text for each in scored.values() for query in each}
    splits = {name: _split(collection.sources[name], queries, corpus, settings) for name, queries in scored.items()}

    spans = synthetic_queries(free, min(SPANS_A_PASSAGE * len(free), MOST_SPANS), sorted(taken), chance)
    made = training_queries(scored | {"train": [Query("", text, {id_: 1}) for text, id_ in spans]})
    real = collection.queries["train"]
    real = real * max(min(int(REAL_TO_SYNTHETIC * len(made) / max(len(real), 1)), MOST_REPEATS), 1)
    prompt, places = _prompt(settings, "query"), {id_: place for place, id_ in enumerate(ids) if id_ in free}
    texts = [(query.text, prompt, query.relevant) for query in (*real, *made)]
    if settings["encode"] == "both":  # a passage is to find its own vector
        passages = [(text, _prompt(settings, "document"), [id_]) for id_, text in free.items()]
        texts += passages * max(int(PASSAGE_SHARE * len(texts) / len(passages)), 1)
    rows, first = [{"text": text, "prompt": prompt} for text, prompt, _ in texts], len(ids) - len(places)
    judged = [
        row | {"targets": {"passage": places[id_], "first_passage": first}}
        for row, (*_, relevant) in zip(rows, texts, strict=True)
        for id_ in relevant
        if id_ in places
    ]
    train = Split(collection.sources["train"], rows, labelled=False).sample(options.max_train_samples, options.seed)
    supervised = Split(train.source, judged).sample(options.max_train_samples, options.seed)
    return Splits(train, splits["dev"], splits.get("test"), supervised if judged and splits["dev"].labelled else None)


def read_split(
    path: Path,
    settings: Mapping[str, Any],
    *,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    labels: bool = True,
) -> Split:
    """Return a table's texts to encode or, to be scored, the queries of a file in BEIR's layout."""
    if not labels:
        return Split(str(path), _texts(path, settings, text_columns), labelled=False)
    if label_column or not (layout := Layout.around(path)):
        raise InputError(
            f"{path}: an embedder is scored on a folder in BEIR's layout, with no --label_column; name one of its "
            "qrels, such as FOLDER/qrels/test.tsv, or a file of queries that has a corpus.jsonl beside it"
        )
    cut = character_limit(settings["max_seq_length"], settings["truncation_side"])
    collection = read_for_scoring(layout, TOOL_PASSAGES, cut, text_columns)
    return _split(str(path), collection.queries["dev"], _corpus(collection, [*collection.passages], settings), settings)


def row_from_text(parts: Sequence[str], settings: Mapping[str, Any]) -> Row:
    if len(parts) > 2:
        raise InputError('--text takes one text, or a prompt\'s name and a text, as in --text query "Who?"')
    return {"text": parts[-1], "prompt": _named_prompt(settings, parts[0] if parts[1:] else None, "--text")}


def _texts(path: Path, settings: Mapping[str, Any], given: Sequence[str]) -> list[Row]:
    names, rows = (*PASSAGE_NAMES, *QUERY_NAMES), list[Row]()
    table = read_table(path, (*names, "prompt_name", *given))
    columns, named = text_columns(table, given, "--text_columns", names, (), titled=True), table.find("prompt_name")
    for number, row in table:
        where = f"{path}, row {number}"
        text = joined_text(row, columns, where)
        rows.append({"text": text, "prompt": _named_prompt(settings, row[named] if named else None, where)})
    return rows


def _named_prompt(settings: Mapping[str, Any], name: str | None, where: str) -> str:
    prompts = settings["prompts"]
    if name in _PROMPT_NAMES["document"] and settings["encode"] == "queries":
        raise InputError(f"{where}: this model is for queries alone; encode documents with its original")
    if name and name not in (known := prompts | _PROMPT_NAMES):
        raise InputError(f"{where}: {name!r} is not a prompt's name; this model has {', '.join(known)}")
    return (
        _prompt(settings, name) if name in _PROMPT_NAMES else prompts.get(name or settings["default_prompt_name"], "")
    )


def _prompt(settings: Mapping[str, Any], side: str) -> str:
    """Return the prompt of `encode_query` or of `encode_document`."""
    found = (settings["prompts"].get(name) for name in (*_PROMPT_NAMES[side], settings["default_prompt_name"]))
    return next((prompt for prompt in found if prompt), "")


def _corpus(collection: Collection, ids: Sequence[str], settings: Mapping[str, Any]) -> list[Row]:
    prompt = _prompt(settings, "document")
    return [{"id": id_, "text": collection.passages[id_], "prompt": prompt} for id_ in ids]


def _split(source: str, queries: Sequence[Query], corpus: list[Row], settings: Mapping[str, Any]) -> Split:
    rows = [query.row | {"text": query.text, "prompt": _prompt(settings, "query")} for query in queries]
    return Split(source, rows, queries[0].judgements is not None, corpus)


def _affordable(collection: Collection, options: Any, source: Source) -> int:
    """Return how many passages the original has time to encode."""
    some = [*collection.passages.values()][:: max(len(collection.passages) // 200, 1)]
    tokens = sum(min(len(encoding), options.max_seq_length) for encoding in source.tokenizer.encode_batch(some))
    return max(
        int(options.tokens_within(INDEX_SHARE, source.encoder_config.weights) * len(some) / tokens), LEAST_PASSAGES
    )


def _within(collection: Collection, size: int, chance: random.Random) -> tuple[dict[str, list[Query]], list[str]]:
    """Return the queries to score, and about `size` passages to search: their relevant ones, and then hard others."""
    scored = {name: queries for name, queries in collection.queries.items() if name != "train"}
    if len(collection.passages) <= size:
        return scored, list(collection.passages)
    kept, ids = {name: list[Query]() for name in scored}, dict[str, None]()
    for turn in itertools.zip_longest(*(chance.sample(queries, len(queries)) for queries in scored.values())):
        if len(ids) >= RELEVANT_SHARE * size and len(kept["dev"]) >= LEAST_QUERIES:
            break
        for name, query in zip(scored, turn, strict=True):
            kept[name] += [query] if query else []
            ids |= dict.fromkeys(id_ for id_ in (query.relevant if query else ()) if id_ in collection.passages)
    rankings = top_passages(collection.passages, [query.text for each in kept.values() for query in each], size)
    hard = dict.fromkeys(id_ for rank in zip(*rankings, strict=True) for id_ in rank if id_ not in ids)
    ids |= dict.fromkeys(itertools.islice(hard, max(size - len(ids), size // 3)))
    say(
        f"{len(kept['dev']):,} dev queries search {len(ids):,} of the passages: their relevant ones, and BM25's best. "
        "--max_corpus_size, or else --time_budget, sets how many."
    )
    return kept, list(ids)
