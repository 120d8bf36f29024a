"""A dry run names the columns that each reader chose."""

import json

import pytest
from runs import status_of
from tiny import write_checkpoint

ASKED = '{"id": "1", "question": "who", "context": "anna lives", "answers": {"text": ["anna"], "answer_start": [0]}}\n'
SPANS = '{"text": "anna lives", "spans": [{"start": 0, "end": 4, "label": "PER"}]}\n'


@pytest.mark.parametrize(
    ("task", "name", "content", "text", "label"),
    [
        ("seq-cls", "a.csv", "id,review,label\n1,a good film,positive\n2,a bad one,negative\n", ["review"], "label"),
        ("token-cls", "a.txt", "anna NNP B-PER\nlives VBZ O\n\ntom NNP B-PER\n", ["1"], "3"),
        ("token-cls", "a.jsonl", '{"words": ["anna", "lives"], "ner": ["B-PER", "O"]}\n', ["words"], "ner"),
        ("token-cls", "a.jsonl", SPANS, ["text"], "spans"),
        (
            "token-cls",
            "a.conllu",
            "1\tanna\tanna\tPROPN" + "\t_" * 6 + "\n2\tlives\tlive\tVERB" + "\t_" * 6,
            ["form"],
            "upos",
        ),
        ("qa", "a.jsonl", ASKED, ["question", "context"], "answers"),
    ],
)
def test_the_plan_names_the_columns(tmp_path, capsys, task, name, content, text, label):
    train, dev = tmp_path / name, tmp_path / f"dev_{name}"
    train.write_text(content)
    dev.write_text(content.replace("lives", "is").replace("anna", "film").replace("a good", "good").replace("one", ""))
    options = {"max_query_length": 20, "doc_stride": 8} if task == "qa" else {}
    options |= {"model_name_or_path": write_checkpoint(tmp_path / "model", head=None), "output_dir": tmp_path / "out"}
    assert status_of(task, train_file=train, dev_file=dev, dry_run=True, **options) == 0
    plan = json.loads((tmp_path / "out/plan.json").read_text())
    assert plan["columns"] == {str(file): {"text": text, "label": [label]} for file in (train, dev)}
    assert f"columns: text from {', '.join(map(repr, text))}; label from {label!r}" in capsys.readouterr().out
