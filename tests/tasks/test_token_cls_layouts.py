"""Entities as character offsets, CoNLL-U, and words without a tag."""

import json

import pytest
from slimline.tasks.intent_and_slots import compress_intent_slots
from slimline.tasks.token_classification import compress_token_cls
from slimline.tasks.token_classification.data import read_split
from task_building import build, write

from compression_core import InputError
from compression_core.data.chunks import entities
from compression_core.data.words import words_of
from compression_core.task import IGNORED

LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SETTINGS = {"id2label": dict(enumerate(LABELS)), "tag_scheme": "IOB2", "word_unit": "word"}
EXAMPLES = [("Nobody came.", []), ("Tom King left Rome.", [(0, 9, "PER"), (14, 18, "LOC")])]


def tagger(tmp_path, labels=LABELS, **options):
    return build(compress_token_cls, tmp_path, "TokenClassification", labels, **options)


def jsonl(folder, rows):
    return write(folder / "a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def found(path):
    rows = read_split(path, SETTINGS).take()
    return [[(entity["text"], entity["type"]) for entity in entities(row, row["tags"])] for row in rows]


def objects(spans, keys=("start", "end", "label")):
    return [dict(zip(keys, span, strict=True)) for span in spans]


def regions(text, spans):
    return [{"start": start, "end": end, "text": text[start:end], "labels": [kind]} for start, end, kind in spans]


EXPORTS = {
    "doccano": lambda text, spans: {"id": 1, "text": text, "label": spans},
    "doccano, relations": lambda text, spans: {
        "text": text,
        "entities": objects(spans, ("start_offset", "end_offset", "label")),
        "relations": [],
    },
    "Prodigy": lambda text, spans: {
        "text": text,
        "tokens": [{"text": text[:3], "start": 0, "end": 3, "id": 0}],
        "spans": objects(spans),
        "answer": "accept",
    },
    "spaCy": lambda text, spans: {"text": text, "ents": objects(spans), "sents": [{"start": 0, "end": len(text)}]},
    "spaCy, pairs": lambda text, spans: [text, {"entities": spans}],
    "spaCy, training": lambda text, spans: {"id": 0, "paragraphs": [{"raw": text, "entities": spans}]},
    "Label Studio": lambda text, spans: {
        "data": {"text": text},
        "annotations": [{"result": [{"type": "labels", "value": value} for value in regions(text, spans)]}],
    },
    "Label Studio, JSON-MIN": lambda text, spans: {"text": text} | ({"label": regions(text, spans)} if spans else {}),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gives_the_same_entities(tmp_path, name):
    rows = [EXPORTS[name](*example) for example in EXAMPLES]
    for path in (jsonl(tmp_path, rows), write(tmp_path / "a.json", json.dumps(rows, indent=1))):
        assert found(path) == [[], [("Tom King", "PER"), ("Rome", "LOC")]]
        assert [row["text"] for row in read_split(path, SETTINGS, labels=False).rows] == [t for t, _ in EXAMPLES]


def test_spans_in_a_csv_file(tmp_path):
    cell = json.dumps(regions(*EXAMPLES[1])).replace('"', '""')
    path = write(tmp_path / "a.csv", f'id,label,text\n1,,Nobody came.\n2,"{cell}",Tom King left Rome.\n')
    assert found(path) == [[], [("Tom King", "PER"), ("Rome", "LOC")]]


def test_spans_off_token_edges_and_overlaps_are_counted(tmp_path, capsys):
    spans = [(0, 2, "PER"), (7, 11, "LOC"), (18, 26, "LOC"), (22, 26, "PER")]
    path = jsonl(tmp_path, [{"text": "Tom of Rome-based New York", "label": spans}])
    assert found(path) == [[("Tom", "PER"), ("Rome", "LOC"), ("New York", "LOC")]]
    messages = capsys.readouterr().err
    assert "1 of 4 entities do not fall on token edges" in messages
    assert "1 of 4 entities overlap" in messages


def test_a_blank_entity_is_left_out(tmp_path, capsys):
    assert found(jsonl(tmp_path, [{"text": "Tom  left", "label": [[0, 3, "PER"], [3, 5, "LOC"]]}])) == [
        [("Tom", "PER")]
    ]
    assert "1 of 2 entities hold nothing but white space" in capsys.readouterr().err


def test_offsets_that_count_an_emoji_twice(tmp_path):
    label = [{"start": 3, "end": 6, "text": "Tom", "labels": ["PER"]}]
    assert found(jsonl(tmp_path, [{"text": "😀 Tom", "label": label}])) == [[("Tom", "PER")]]


@pytest.mark.parametrize(
    ("span", "message"),
    [([0, 9, "PER"], "has 8 characters"), ({"start": 4, "end": 8, "text": "Tom", "label": "PER"}, "not 'Tom'")],
)
def test_wrong_offsets_are_refused(tmp_path, span, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        found(jsonl(tmp_path, [{"text": "Tom left", "label": [span]}]))


def test_a_row_without_its_text_is_named(tmp_path):
    with pytest.raises(InputError, match="row 1: 'text' is not a text"):
        found(jsonl(tmp_path, [{"label": []}, {"text": "Tom left", "label": [[0, 3, "PER"]]}]))


def test_a_rejected_example_is_only_text(tmp_path):
    rows = [
        {"text": "Tom left", "spans": objects([(0, 3, "PER")]), "answer": a} for a in ("reject", "accept", "ignore")
    ]
    path = jsonl(tmp_path, rows)
    splits = tagger(tmp_path, train_file=path, dev_file=path).splits
    assert [row["tags"] for row in splits.train.rows] == [["B-PER", "O"], [None, None], [None, None]]
    assert len(splits.dev) == 1


TREEBANK = "\n".join(
    line if line.startswith("#") or not line else "\t".join([*line.split(), *"_____"])
    for line in (
        *("# text = We won't", "1 We we PRON PRP", "2-3 won't _ _ _", "2 wo will AUX MD", "3 n't not PART RB"),
        *("3.1 go go VERB VB", "", "# sent_id = 2", "1 # # SYM NN", "2 it it _ PRP"),
    )
)


@pytest.mark.parametrize(
    ("column", "labels"), [(None, "AUX PART PRON SYM"), ("XPOS", "MD NN PRP RB"), ("5", "MD NN PRP RB")]
)
def test_conllu(tmp_path, column, labels):
    path = write(tmp_path / "a.conllu", TREEBANK)
    task = build(compress_token_cls, tmp_path, train_file=path, dev_file=path, label_column=column)
    assert [*map(words_of, task.splits.dev.rows)] == [["We", "wo", "n't"], ["#", "it"]]
    assert task.head.labels == tuple(labels.split())


def test_conllu_plus_names_its_own_columns(tmp_path):
    text = "# global.columns = ID FORM NE\n# text = Tom left\n1\tTom\tB-PER\n2\tleft\tO\n"
    assert found(write(tmp_path / "a.conllup", text)) == [[("Tom", "PER")]]


def test_conllu_follows_the_models_labels_and_names_a_broken_row(tmp_path):
    task = tagger(tmp_path, ["MD", "NN", "PRP", "RB"], dev_file=write(tmp_path / "a.txt", TREEBANK))
    assert task.label_counts(task.splits.dev) == {"MD": 1, "NN": 1, "PRP": 2, "RB": 1}
    with pytest.raises(InputError, match="row 4"):
        found(write(tmp_path / "a.txt", TREEBANK.replace("\twill", "")))


@pytest.mark.parametrize(
    "text",
    [
        '{"tokens": ["tom", "a", "saw"], "tags": [1, -100, 0]}\n{"tokens": ["it"], "tags": [-100]}',
        "tom B-PER\na -100\nsaw O\n\nit -1\n",
    ],
)
def test_words_without_a_tag(tmp_path, capsys, text):
    path = write(tmp_path / "a.txt", text)
    task = tagger(tmp_path, train_file=path, dev_file=path)
    targets = [feature.targets["logits"][1:-1] for feature in task.evaluator.encode(task.splits.train.take())]
    assert targets == [[1, IGNORED, 0], [IGNORED]]
    assert (len(task.splits.dev), task.label_counts(task.splits.train)) == (1, {"O": 1, "B-PER": 1})
    assert "2 words have no tag" in capsys.readouterr().out


def test_utterances_without_an_intent(tmp_path):
    folder = tmp_path / "train"
    for name, text in {"seq.in": "a b\nc d\ne f", "seq.out": "O B-x\n-100 O\nO O", "label": "go\nstop\n-1"}.items():
        write(folder / name, text)
    task = build(compress_intent_slots, tmp_path, train_file=folder, dev_file=folder)
    features = task.evaluator.encode(task.splits.train.take())
    assert (task.head.labels, len(task.splits.dev)) == (("go", "stop"), 2)
    assert [feature.targets["intent_logits"] for feature in features] == [0, 1, IGNORED]
    assert features[1].targets["slot_logits"] == [IGNORED, IGNORED, 0, IGNORED]
