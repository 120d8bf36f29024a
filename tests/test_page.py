"""`report.html`, and the changes that it shows."""

import json
import shlex
from html.parser import HTMLParser

import pytest
from jobs import write_sentiment
from runs import compress, predict
from tiny import write_checkpoint

from compression_core.options import Options
from slimline.arguments import parse_options
from slimline.report.page import _axis

MARKUP = '<script>alert("x")</script><img src=//example.org/x>'
LABELS = ("<b>no</b>", "yes & {{ more }}")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    lines = [line.split("\t") for line in write_sentiment(folder / "plain.tsv", 200).read_text().splitlines()[1:]]
    rows = [{"text": f"{text} {MARKUP}", "label": LABELS[label == "positive"]} for text, label in lines]
    data = folder / "my data.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))
    options = {"train_file": data, "dev_file": data, "strategy": "prune", "keep_flops": 0.001, "max_seq_length": 10}
    options |= {"do_train": True, "max_steps": 60, "learning_rate": 3e-3, "max_metric_drop": 100}
    model = write_checkpoint(folder / "model", labels=LABELS)
    report = compress("seq-cls", folder / "out", model_name_or_path=model, **options)
    return folder, report, Page((folder / "out/report.html").read_text("utf-8"))


def test_users_text_stays_text_and_nothing_is_fetched(run):
    _, report, page = run
    assert all(text in page.text for text in (MARKUP, *LABELS, report["command"], "floor", "winner"))
    assert not {"script", "img", "link", "iframe"} & {*page.tags}
    assert not {"src", "href"} & page.attributes
    assert page.tags.count("circle") == len(report["candidates"]) + 1


@pytest.mark.parametrize(("values", "first"), [([1, 20], 0), ([0, 0], 0), ([-3, 20], -5), ([85, 95], 84)])
def test_an_axis_goes_below_zero_only_for_a_value_that_does(values, first):
    ticks = _axis(values, 0, 1).ticks
    assert ticks[0] == first
    assert ticks[-1] > max(values)


def test_the_changes_are_those_between_the_two_saved_models(run, capsys):
    folder, report, _ = run
    changes = report["changes"]
    assert changes["count"] == round(report["rows"]["dev"] * (1 - report["best"]["agreement"] / 100)) > 0
    assert [found["label"] for found in changes["classes"]] == list(LABELS)
    example = changes["examples"][0]
    assert predict(capsys, folder / "out", "--text", *example["text"])[0]["label"] == example["best"]
    assert example["original"] != example["best"]


def test_the_command_gives_the_same_options(run):
    _, report, _ = run
    _, script, *words = shlex.split(report["command"])
    assert script.endswith("compress_seq_cls.py")
    options = parse_options(Options, words)
    for name in ("train_file", "strategy", "keep_flops", "max_metric_drop", "max_seq_length", "output_dir"):
        assert getattr(options, name) == report["options"][name]
