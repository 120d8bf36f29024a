"""The nested exports of Label Studio and spaCy, as tables with a text and its annotations in each row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from compression_core.data.tables import NumberedRows, Table
from compression_core.errors import InputError

Record = dict[str, Any]


def unnested(table: Table) -> Table:
    """Return an export with its fields as columns, and any other table as it is."""
    first = next((row for _, row in table), {})
    if (unnest := _unnester(first)) is None:
        return table

    def records() -> NumberedRows:
        for number, row in table:
            try:
                yield from ((number, record) for record in unnest(row))
            except (AttributeError, KeyError, TypeError, ValueError):
                raise InputError(
                    f"{table.path}, row {number}: not laid out as the first row is; fix it, or export the file again"
                ) from None

    columns = tuple(dict.fromkeys(name for _, record in records() for name in record))

    def rows() -> NumberedRows:
        return ((number, {name: record.get(name) for name in columns}) for number, record in records())

    return replace(table, columns=columns, rows=rows, has_header=True)


def decision(row: Mapping[str, Any]) -> str:
    """Return Prodigy's `accept`, `reject` or `ignore`. A row of any other file is accepted."""
    return row["answer"] if row.get("answer") in ("reject", "ignore") else "accept"


def _unnester(row: Record) -> Callable[[Record], Iterator[Record]] | None:
    is_task = row.keys() & {"annotations", "completions"} or row.keys() <= {"id", "data", "meta", "predictions"}
    if is_task and isinstance(row.get("data"), dict):
        return _label_studio
    paragraphs = row["paragraphs"] if isinstance(row.get("paragraphs"), list) else ()
    if any(isinstance(paragraph, dict) and paragraph.keys() & {"raw", "sentences"} for paragraph in paragraphs):
        return _spacy_paragraphs
    if list(row) == ["1", "2"] and _is_pair([*row.values()]):
        return lambda row: iter([{"text": row["1"], **row["2"]}])
    if isinstance(pairs := row.get("annotations"), list) and any(map(_is_pair, pairs)):
        return lambda row: ({"text": text, **notes} for text, notes in filter(None, row["annotations"]))
    return None


def _is_pair(value: Any) -> bool:
    """Tell whether a value is spaCy's `[text, {"entities": ...}]`."""
    return isinstance(value, list) and list(map(type, value)) == [str, dict]


def _label_studio(task: Record) -> Iterator[Record]:
    """Of several annotations, the ground truth counts, or else the last. A skipped task is ignored, as in Prodigy."""
    done = [one for one in task.get("annotations") or task.get("completions") or () if not one.get("was_cancelled")]
    if not done:
        yield {**task["data"], "answer": "ignore"}
        return
    results = next((one for one in done if one.get("ground_truth")), done[-1])["result"]
    record: Record = {}
    for result in results:
        value = result.get("value", {})
        if "start" in value and "labels" in value:
            record.setdefault("spans", []).append(value)
        elif "choices" in value:
            record.setdefault(f"choices:{result.get('from_name')}", []).extend(value["choices"])
    yield {**task["data"], **record}


def _spacy_paragraphs(document: Record) -> Iterator[Record]:
    """Yield the paragraphs of spaCy's training JSON, with offsets if it has them and otherwise a tag a word."""
    for paragraph in document["paragraphs"]:
        tokens = [token for sentence in paragraph.get("sentences", ()) for token in sentence["tokens"]]
        words = [token["orth"] for token in tokens]
        record: Record = {"text": paragraph.get("raw") or " ".join(words)}
        if paragraph.get("cats"):
            record["cats"] = {entry["label"]: entry["value"] for entry in paragraph["cats"]}
        if paragraph.get("raw") and "entities" in paragraph:
            record["entities"] = paragraph["entities"]
        elif any("ner" in token for token in tokens):
            tags = (token.get("ner", "-") for token in tokens)
            record |= {"tokens": words, "ner": [-100 if tag == "-" else tag for tag in tags]}
        yield record
