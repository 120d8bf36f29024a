"""`slimline check`, `slimline set-threshold`, and the model card that they read."""

import json
import shutil

import pytest
from huggingface_hub import metadata_load
from jobs import ROOT, sentences
from runs import compress, predict, tool
from tiny import undecided, write_checkpoint


def check(folder, tmp_path, *words):
    status = tool("check", folder, "--output_file", tmp_path / "check.json", "--threads", 1, *words)
    return status, json.loads((tmp_path / "check.json").read_text())


def test_the_card_has_the_figures_and_the_licence_and_none_of_the_data(pruned, text):
    card, report = (pruned / "best/README.md").read_text(), json.loads((pruned / "report.json").read_text())
    front_matter = metadata_load(pruned / "best/README.md")
    assert (front_matter["license"], front_matter["pipeline_tag"]) == ("mit", "text-classification")
    assert front_matter["slimline"]["original"] == {"name": str(pruned.parent / "model")}
    assert all(part in card for part in (f"{report['best']['speedup']:.2f}×", report["hardware"]["cpu"], "| mit |"))
    assert report["changes"]["examples"]
    assert not [line for line in text.read_text().splitlines() if len(line) > 15 and line in card]
    assert text.name not in card


def test_a_copied_best_is_checked_against_the_original_that_its_card_records(pruned, text, tmp_path, capsys):
    best = shutil.copytree(pruned / "best", tmp_path / "copy")
    status, result = check(best, tmp_path, "--dev_file", text)
    ours = [answer["label"] for answer in predict(capsys, best, "--file", text)]
    _, itself = check(best, tmp_path, "--dev_file", text, "--against", best)
    _, by_run = check(best, tmp_path, "--dev_file", text, "--against", pruned)
    assert (status, result["labelled"], itself["agreement"]) == (0, False, 100)
    assert 0 < result["drop"] == pytest.approx(100 - result["agreement"]) == by_run["drop"]
    assert result["drop_interval"][0] < result["drop"] < result["drop_interval"][1]
    assert result["probabilities"]["decisions"][0]["changed"] == round(result["drop"] * len(ours) / 100)

    # With its own predictions as the labels, it is the original that is wrong.
    rows = map("\t".join, zip(text.read_text().splitlines(), ours, strict=True))
    (tmp_path / "dev.tsv").write_text("\n".join(["text\tlabel", *rows]))
    status, labelled = check(best, tmp_path, "--dev_file", tmp_path / "dev.tsv", "--max_metric_drop", 0)
    assert (status, labelled["best"], labelled["original"]) == (0, 100, pytest.approx(result["agreement"]))
    assert {entry["label"]: entry["best"] for entry in labelled["classes"]} == dict.fromkeys(ours, 100)


def test_a_broken_floor_gives_status_3(pruned, text, tmp_path, capsys):
    status, result = check(pruned, tmp_path, "--dev_file", text, "--max_metric_drop", 0.1)
    assert (status, result["within_floor"]) == (3, False)
    assert "the floor is broken" in capsys.readouterr().out


def test_a_cut_vocabulary_is_checked_against_the_original_on_its_own_tokens(tmp_path):
    (text := tmp_path / "text.txt").write_text("the film was good\nit is bad")
    options = {"prune_embeddings": True, "max_vocab_size": 100, "strategy": "embeddings", "max_metric_drop": 100}
    model, dev = undecided(write_checkpoint(tmp_path / "model"), sentences(60, 9)), tmp_path / "dev.txt"
    dev.write_text("\n".join(sentences(60, 9)))
    report = compress(
        "seq-cls",
        tmp_path / "out",
        model_name_or_path=model,
        train_file=text,
        **options,
        max_class_drop=1,
        dev_file=dev,
    )
    assert check(tmp_path / "out", tmp_path, "--dev_file", dev)[1]["drop"] == pytest.approx(report["best"]["drop"])
    assert report["best"]["drop"] > 0


@pytest.mark.parametrize(
    ("original", "said"),
    [
        ({"labels": ("positive", "negative")}, "has the labels"),
        ({"head": "TokenClassification"}, "another task"),
        ({"head": None}, "no trained head"),
    ],
)
def test_another_model_is_no_original(pruned, text, tmp_path, capsys, original, said):
    assert tool("check", pruned, "--dev_file", text, "--against", write_checkpoint(tmp_path, **original)) == 2
    assert said in capsys.readouterr().err


def test_a_folder_with_no_card_needs_its_original_named(text, capsys):
    assert tool("check", ROOT / "tests/stored/1/best", "--dev_file", text) == 2
    assert "--against" in capsys.readouterr().err


@pytest.mark.parametrize("stored", [False, True])
def test_a_cascades_threshold_can_be_set(cascade, text, tmp_path, stored):
    best = shutil.copytree(ROOT / "tests/stored/1/cascade/best" if stored else cascade / "best", tmp_path / "copy")
    shares = []
    for threshold in 0, 1:
        assert tool("set_threshold", best, threshold) == 0
        shares.append(check(best, tmp_path, "--dev_file", text, "--against", best)[1]["early_exits"])
    assert shares == [1, 0]
    assert json.loads((best / "config.json").read_text())["cascade"]["confidence_threshold"] == 1
    assert stored or (best / "README.md").read_text().count("has since been set to") == 1


def test_a_threshold_that_was_only_edited_in_the_config_is_refused(cascade, pruned, tmp_path, capsys):
    config = (best := shutil.copytree(cascade / "best", tmp_path / "copy")) / "config.json"
    config.write_text(config.read_text().replace('"confidence_threshold": 0.7', '"confidence_threshold": 0.9'))
    assert tool("predict", best, "--text", "good") == 2
    assert f"slimline set-threshold {best} 0.9" in capsys.readouterr().err
    assert tool("set_threshold", best, 1.5) == tool("set_threshold", pruned, 0.5) == 2
