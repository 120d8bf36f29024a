"""`report.html`, and the changes that it shows."""

import json
import re
import shlex
from html.parser import HTMLParser

import pytest
from jobs import ROOT, write_sentiment
from runs import compress, predict
from tiny import write_checkpoint

from compression_core.options import Options
from slimline.arguments import parse_options
from slimline.report.page import render_page
from slimline.report.table import show_report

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
    assert all(text in page.text for text in (MARKUP, *LABELS, report["command"], "floor", "selected"))
    assert not {"script", "img", "link", "iframe"} & {*page.tags}
    assert not {"src", "href"} & page.attributes
    assert "under 1% of the FLOPs" in page.text
    assert page.tags.count("circle") == len(report["candidates"]) + 1


def stored_report(folder=""):
    return json.loads((ROOT / "tests/stored/1" / folder / "report.json").read_text())


@pytest.mark.parametrize(("lowest", "goes_below_zero"), [(0, False), (100, False), (-3, True)])
def test_an_axis_goes_below_zero_only_for_a_value_that_does(lowest, goes_below_zero):
    report = stored_report()
    report["candidates"][0] |= {"score": lowest, "speedup": 20}
    assert bool(re.search(r">-\d+×?</text>", render_page(report))) == goes_below_zero


@pytest.mark.parametrize(
    ("folder", "said"),
    [
        ("", "float, fewer FLOPs, the same score"),
        ("cascade", "20.83 points better (95% interval: 14.15 to 28.33 better)"),
    ],
)
def test_the_page_and_the_terminal_say_the_same_of_a_first_release_report(tmp_path, capsys, folder, said):
    report = stored_report(folder)
    show_report(report, tmp_path)
    for text in capsys.readouterr().out, Page(render_page(report)).text:
        assert said in text
        assert all(model["path"] in text for model in report["candidates"])


def test_a_model_with_routed_ffns_is_shown():
    report = stored_report()
    for model in report["original"], *report["candidates"]:
        model["wide_neurons"] = [16, 0]
    assert "Routed FFN" in render_page(report)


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
