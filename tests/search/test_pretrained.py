"""Pretrained students in a search."""

from dataclasses import replace

import pytest
from jobs import dev_features, make_data
from runs import compress, predict, status_of
from tiny import WORDS, tiny_model, write_checkpoint

from slimline.search.pretrained import pick_student, short_list


@pytest.mark.usefixtures("use_timer")
def test_a_named_student_is_trained_and_the_report_gives_its_licence(trained, tmp_path, capsys):
    student = write_checkpoint(
        tmp_path / "student", "roberta", None, layers=1, hidden=16, heads=2, neurons=16, words=WORDS[::-1]
    )
    (student / "README.md").write_text("---\nlicense: mit\n---\nA model.\n")
    options = {"student": student, "time_budget": "110s", "learning_rate": 5e-3}
    report = compress("seq-cls", tmp_path / "out", **trained, **options)
    (made, *_) = (model for model in report["candidates"] if "student" in model)
    assert made["student"] == {"name": str(student), "license": "mit"}
    assert (made["hidden_size"], made["score"] > 90) == (16, True)
    assert f"The pretrained student {student} (licence: mit)" in capsys.readouterr().out
    assert "licence: mit" in (tmp_path / "out/report.html").read_text()
    assert predict(capsys, tmp_path / "out", "--text", "the film was great")[0]["label"] == "positive"


def test_a_student_that_cannot_be_had_is_refused_before_any_work(trained, tmp_path, capsys):
    assert status_of("seq-cls", output_dir=tmp_path / "out", student="./absent", **trained) == 2
    assert "./absent" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_first_that_is_small_enough_and_has_the_texts_words_is_picked(tmp_path, monkeypatch, capsys):
    original = tiny_model(tmp_path)
    large, foreign, fitting = (
        str(write_checkpoint(tmp_path / name, head=None, words=words))
        for name, words in {"large": WORDS, "foreign": WORDS[:20], "fitting": WORDS[::-1]}.items()
    )

    def picked(ours, **own):
        monkeypatch.setattr("slimline.search.pretrained.SHORT_LIST", ours)
        data = make_data(original)
        source = pick_student(original.source, dev_features(data), short_list(replace(data.task, **own), 10))
        return source and source.name

    assert picked({large: 9, foreign: 1, fitting: 2}) == fitting
    assert picked({foreign: 1}) is None
    assert "suits this text" in capsys.readouterr().out
    assert picked({"./unreachable": 1}) is None
    assert "going on without a pretrained student" in capsys.readouterr().out
    assert picked({"./unreachable": 1, fitting: 2}) == fitting
    assert picked({fitting: 2}, students={large: 3}) == large


@pytest.mark.usefixtures("use_timer")
@pytest.mark.slow
@pytest.mark.parametrize(("options", "tried"), [({}, True), ({"student": "none"}, False)])
def test_with_time_enough_one_is_picked_unless_that_is_forbidden(noisy, tmp_path, monkeypatch, options, tried):
    student = write_checkpoint(tmp_path / "student", head=None, layers=1, hidden=16, heads=2, neurons=16)
    monkeypatch.setattr("slimline.search.pretrained.SHORT_LIST", {str(student): 1500})
    monkeypatch.setattr("slimline.search.constants.PRETRAINED_TOKENS", 1000)
    report = compress("seq-cls", tmp_path / "out", time_budget="110s", **noisy, **options)
    assert any("student" in model for model in report["candidates"]) == tried
