"""A test collection: a sample of a corpus, and the queries of each split. Its memory does not grow with the files."""

from __future__ import annotations

import itertools
import random
import unicodedata
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from compression_core.errors import InputError
from compression_core.retrieval.files import Judgements, read_judgements, read_passages, read_queries
from compression_core.retrieval.layout import Layout
from compression_core.retrieval.options import CORPUS_SIZE, RetrievalOptions
from compression_core.retrieval.synthetic import synthetic_queries
from compression_core.terminal import say, warn

MOST_QUERIES = 5000  # of a split
HELD_OUT, LEAST_DEV = 1000, 200  # dev queries, where no file names them; a ranking metric needs hundreds
CHARACTERS_A_TOKEN = 32  # more than any text has, so a passage can be cut there without changing its tokens

T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    id: str
    text: str
    judgements: dict[str, int] | None = None

    @property
    def relevant(self) -> list[str]:
        return [passage for passage, relevance in (self.judgements or {}).items() if relevance > 0]

    @property
    def row(self) -> dict[str, Any]:
        return {"id": self.id} | ({} if self.judgements is None else {"judgements": self.judgements})


@dataclass(frozen=True)
class Collection:
    passages: dict[str, str]  # by id
    corpus_size: int  # before it was sampled
    queries: dict[str, list[Query]] = field(default_factory=dict)  # by split; there is always a dev split
    sources: dict[str, str] = field(default_factory=dict)  # by split, for messages


def read_collection(options: RetrievalOptions, truncation_side: str) -> Collection:
    """Return the collection that the options name, with dev queries held out or made up if need be."""
    layout, chance = Layout.of(options), random.Random(options.seed)
    judgements = {split: read_judgements(paths) for split, paths in layout.qrels.items()}
    sources = {split: str(paths[0]) for split, paths in layout.qrels.items()}
    if "test" in judgements and len(judgements) == 1:
        say(f"Only {sources['test']} has judgements, so its queries serve as dev's.")
        judgements, sources = {"train": judgements["test"]}, {"train": sources["test"]}
    queries = _queries(layout, judgements, options.query_column, chance)
    sources.setdefault("train", str((layout.queries or layout.corpus)[0]))
    if "dev" not in queries and layout.queries:
        queries["train"], queries["dev"] = hold_out(queries["train"], chance)
        sources["dev"] = f"{sources['train']} (held out)"
        say(f"There are no dev queries, so {len(queries['dev']):,} of those in {sources['train']} are held out.")
    for split in queries.keys() - {"train"}:
        queries[split] = sample(queries[split], options.max_eval_samples, chance=random.Random(options.seed))
    size, cut = options.max_corpus_size or CORPUS_SIZE, character_limit(options.max_seq_length, truncation_side)
    passages, count = _passages(layout, options.text_columns, queries, size, cut, chance)
    if "dev" not in queries:
        made = synthetic_queries(passages, options.max_eval_samples or HELD_OUT // 2, (), chance)
        queries["dev"] = [Query(str(number), text) for number, (text, _) in enumerate(made, 1)]
        sources["dev"] = f"{layout.corpus[0]} (made into queries)"
        say("There are no queries, so some are made from spans of the passages. Real ones give a truer score.")
    queries["train"] = training_queries(queries)
    return Collection(passages, count, queries, sources)


def read_for_scoring(layout: Layout, size: int, cut: slice, columns: Sequence[str] = ()) -> Collection:
    """Return a collection whose dev split is all the judged queries or, without judgements, all the queries."""
    judgements, chance = {split: read_judgements(paths) for split, paths in layout.qrels.items()}, random.Random(0)
    queries = _queries(layout, judgements, None, chance)
    queries = {"dev": queries["dev" if judgements else "train"]}
    return Collection(*_passages(layout, columns, queries, size, cut, chance), queries)


def character_limit(max_seq_length: int, truncation_side: str) -> slice:
    most = CHARACTERS_A_TOKEN * max_seq_length
    return slice(-most, None) if truncation_side == "left" else slice(most)


def sample(items: Sequence[T], size: int | None, chance: random.Random) -> list[T]:
    """Return at most `size` of the items, in their order."""
    return [items[index] for index in sorted(chance.sample(range(len(items)), min(size or len(items), len(items))))]


def training_queries(queries: Mapping[str, Sequence[Any]]) -> list[Any]:
    """Return the training queries that no other split has, in any letter case or spacing."""

    def folded(query: Query) -> str:
        return "".join(unicodedata.normalize("NFKC", query.text).casefold().split())

    scored = {folded(query) for split in queries.keys() - {"train"} for query in queries[split]}
    return [query for query in queries["train"] if folded(query) not in scored]


def hold_out(queries: Sequence[Any], chance: random.Random) -> tuple[list[Any], list[Any]]:
    """Return the training queries, and the dev ones. Judged ones go to dev first, since others can be made up."""
    pool = [index for index, query in enumerate(queries) if query.judgements is not None] or range(len(queries))
    held = {*sample(pool, min(max(len(pool) // 2, LEAST_DEV), HELD_OUT), chance)}
    return [query for index, query in enumerate(queries) if index not in held], [queries[i] for i in sorted(held)]


def _queries(
    layout: Layout, judgements: dict[str, Judgements], column: str | None, chance: random.Random
) -> dict[str, list[Query]]:
    """Return each split's queries. Those that no file judges are training queries."""
    scored = {query for split in judgements.keys() - {"train"} for query in judgements[split]}
    wanted = {
        split: sample([q for q in found if split != "train" or q not in scored], MOST_QUERIES, chance)
        for split, found in judgements.items()
    }
    kept = {query for ids in wanted.values() for query in ids}
    rows = (row for row in read_queries(layout.queries, column) if row[1].strip())
    texts, _ = _reservoir(rows, kept, MOST_QUERIES, chance, layout.queries)
    queries: dict[str, list[Query]] = {"train": []}
    for split, ids in wanted.items():
        queries[split] = [Query(id_, texts[id_], judgements[split][id_]) for id_ in ids if id_ in texts]
        _check_found(len(queries[split]), len(ids), "queries", layout.qrels.get(split, ()), layout.queries)
    queries["train"] += [Query(id_, text) for id_, text in texts.items() if id_ not in kept and id_ not in scored]
    if layout.queries and not texts:
        raise InputError(f"{layout.queries[0]} has no queries; name a file with some, or leave it out")
    return queries


def _passages(
    layout: Layout,
    columns: Sequence[str],
    queries: dict[str, list[Query]],
    size: int,
    cut: slice,
    chance: random.Random,
) -> tuple[dict[str, str], int]:
    judged = {passage for query in itertools.chain(*queries.values()) for passage in query.relevant}
    rows = ((id_, text[cut]) for id_, text in read_passages(layout.corpus, columns) if text.strip() or id_ in judged)
    passages, count = _reservoir(rows, judged, size, chance, layout.corpus)
    if len(passages) < 2:
        raise InputError(f"{layout.corpus[0]} has {len(passages)} passage(s), too few to rank; add more")
    qrels = next(iter(layout.qrels.values()), ())
    _check_found(len(judged & passages.keys()), len(judged), "relevant passages", qrels, layout.corpus)
    if len(passages) < count:
        say(f"The corpus has {count:,} passages, so {len(passages):,} are taken: the relevant ones, and a sample.")
    return passages, count


def _reservoir(
    rows: Iterable[tuple[str | None, str]],
    wanted: Container[str],
    size: int,
    chance: random.Random,
    paths: Sequence[Path],
) -> tuple[dict[str, str], int]:
    """Return the `wanted` rows and `size` random others, by id, and how many there were. A missing id is a number."""
    kept, others, count = list[tuple[int, str, str]](), list[tuple[int, str, str]](), 0
    for count, (id_, text) in enumerate(rows, 1):
        row = count, id_ or str(count), text
        if id_ is not None and id_ in wanted:
            kept.append(row)
        elif len(others) < size:
            others.append(row)
        elif (place := chance.randrange(count - len(kept))) < size:
            others[place] = row
    texts: dict[str, str] = {}
    for _, name, text in sorted(kept + others):
        if texts.setdefault(name, text) != text:
            raise InputError(f"{paths[0]}: two different texts have the id {name!r}; give each its own")
    return texts, count


def _check_found(found: int, wanted: int, what: str, qrels: Sequence[Path], paths: Sequence[Path]) -> None:
    if wanted and not found:
        named = qrels[0].parent if len(qrels) else "the qrels"
        raise InputError(
            f"none of the {what} in {named} is in {paths[0]}; check that it has an _id column, of those ids"
        )
    if found < wanted:
        warn(f"{wanted - found:,} of the {wanted:,} judged {what} are not in {paths[0]}; check their ids")
