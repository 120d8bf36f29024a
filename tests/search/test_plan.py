"""A search's plan repeats it."""

import json

import pytest
from fake_timer import FakeTimer
from jobs import sentences
from runs import compress, predict, status_of


class SlowMachine(FakeTimer):
    def elapsed(self):
        self.now += 7
        return self.now


def test_the_plan_and_the_seed_give_the_same_model_on_a_slower_machine(noisy, use_timer, tmp_path, capsys):
    options = noisy | {"time_budget": "130s", "max_metric_drop": 3}
    first = compress("seq-cls", tmp_path / "first", **options)
    assert any("distilled" in model["made_by"] for model in first["candidates"])
    use_timer(SlowMachine)
    again = compress("seq-cls", tmp_path / "again", plan=tmp_path / "first/auto/plan.json", **options)
    for key in "made_by", "divergence":
        assert [model[key] for model in again["candidates"]] == [model[key] for model in first["candidates"]]
    assert again["warnings"] == first["warnings"]
    ours, theirs = (
        predict(capsys, tmp_path / run, *(f"--text={text}" for text in sentences(20, 5))) for run in ("again", "first")
    )
    assert ours == theirs
    ours, theirs = (json.loads((tmp_path / run / "auto/plan.json").read_text()) for run in ("again", "first"))
    assert ours == theirs
    assert len(compress("seq-cls", tmp_path / "free", **options)["candidates"]) < len(first["candidates"])


@pytest.mark.parametrize(
    ("plan", "options", "said"),
    [
        ({"stages": ["auto"]}, {}, "not the plan of a search"),
        ({"time_budget": "30m", "decisions": {"students": "two"}}, {}, "not the plan of a search"),
        ({"time_budget": "5m", "decisions": {}}, {}, "is for --time_budget 5m"),
        ({"time_budget": "30m", "decisions": {}}, {"do_train": True}, "cannot repeat fine-tuning"),
    ],
)
def test_a_plan_that_cannot_be_followed_is_refused(trained, tmp_path, capsys, plan, options, said):
    (tmp_path / "plan.json").write_text(json.dumps({"format_version": 1} | plan))
    assert status_of("seq-cls", output_dir=tmp_path / "out", plan=tmp_path / "plan.json", **trained, **options) == 2
    assert said in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
