"""`auto` and `prune`, run as a user runs them. No assertion depends on the real clock."""

import json
import re

import pytest
from jobs import sentences, write_sentiment
from runs import QUICK_GRID, compress, predict, status_of
from tiny import write_checkpoint

pytestmark = pytest.mark.usefixtures("use_timer")
slow = pytest.mark.slow


@pytest.fixture
def question_answering(tmp_path):
    """The options for a random QA model and unlabelled text. QA has no cascade, so this is the plain search."""
    (tmp_path / "text.txt").write_text("\n".join(f"who\t{text}" for text in sentences(300)))
    model = write_checkpoint(tmp_path / "model", head="QuestionAnswering", labels=())
    return {"model_name_or_path": model, "train_file": tmp_path / "text.txt", "threads": 1}


def test_it_prunes_and_then_distils_within_the_floor_and_the_budget(question_answering, tmp_path, capsys):
    out, options = tmp_path / "out", {"strategy": "auto", "time_budget": "100s", "max_metric_drop": 30}
    report = compress("qa", out, **question_answering, **options)
    best, (unpruned, pruned, *later) = report["best"], report["candidates"]
    assert 0 < best["drop"] <= 30
    assert 0 < best["expected_drop"] < best["drop_bound"] <= 30
    assert best["speedup"] > 1.3 * unpruned["speedup"]
    assert 50 < report["search"]["seconds"] <= 105
    assert (unpruned["made_by"], pruned["made_by"]) == ("quantised", f"pruned from {unpruned['name']}")
    assert any("distilled" in model["made_by"] for model in later)
    assert len(best["parity"]) == 4
    assert (out / "best/model.onnx").stat().st_size == best["size_bytes"]
    kept = {model["path"] for model in report["candidates"] if model["kept"]}
    assert {str(file.relative_to(out)) for file in out.glob("auto/*/*.onnx")} == kept != {best["path"]}
    assert {file.parent for file in out.rglob("*.pd*")} == {(out / best["path"]).parent}
    described = r"\(INT8, \d+% of the FLOPs.*\): [\d.]+x as fast, [\d.]+ points worse on dev, up to [\d.]+ worse on new"
    assert re.search(f"{pruned['name']} {described}", capsys.readouterr().out)


@slow
def test_a_student_that_is_new_to_the_task_comes_after_distillation(question_answering, tmp_path, monkeypatch):
    student = write_checkpoint(tmp_path / "student", head=None, layers=1, hidden=16, heads=2, neurons=16)
    monkeypatch.setattr("slimline.search.pretrained.SHORT_LIST", {str(student): 1500})
    monkeypatch.setattr("slimline.search.constants.PRETRAINED_TOKENS", 1000)
    report = compress("qa", tmp_path / "out", **question_answering, time_budget="300s", max_metric_drop=30)
    trained = ["student" in model for model in report["candidates"] if "distilled" in model["made_by"]]
    assert (trained[0], trained[-1]) == (False, True)


@slow
def test_spare_time_goes_to_finer_steps_of_pruning(question_answering, tmp_path, monkeypatch):
    monkeypatch.setattr("slimline.search.constants.MIN_GAIN", 9.0)  # more than any step gains

    def speedup(name):
        options = {"time_budget": "300s", "max_metric_drop": 30, "student": "none", "max_train_samples": 30}
        return compress("qa", tmp_path / name, **question_answering, **options)["best"]["speedup"]

    fine = speedup("fine")
    monkeypatch.setattr("slimline.search.constants.LAST_GAIN", 9.0)
    assert fine > speedup("coarse")


def test_a_target_speed_takes_the_place_of_the_floor(trained, tmp_path, capsys):
    out = tmp_path / "out"
    report = compress("seq-cls", out, target_speedup=2, time_budget="45s", test_file=trained["dev_file"], **trained)
    best, fast = report["best"], [model for model in report["candidates"] if model["speedup"] >= 2]
    assert best["speedup"] >= 2
    assert report["candidates"][0]["run_time_products"] == []  # every scale is static
    assert best["score"] == max(model["score"] for model in fast) == report["test"]["best"]
    assert predict(capsys, out, "--text", "the film was great")[0]["label"] == "positive"

    checkpoint = {"model_name_or_path": (out / best["path"]).parent}
    again = compress("seq-cls", tmp_path / "again", do_train=True, max_steps=2, **trained | checkpoint)
    assert again["original"]["neurons"] == best["neurons"] != report["original"]["neurons"]
    assert again["original"]["score"] >= 99


def test_too_few_dev_rows_bar_a_model_that_they_score_well_and_the_report_says_how_many_would_do(noisy, tmp_path):
    options = noisy | {"strategy": "prune", "keep_flops": 0.1, "max_class_drop": 1}
    (pruned,) = compress("seq-cls", tmp_path / "any", max_metric_drop=100, **options)["candidates"]
    assert 0 < pruned["drop"] < pruned["drop_bound"]
    halfway = (pruned["drop"] + pruned["drop_bound"]) / 2
    report = compress("seq-cls", tmp_path / "out", True, max_metric_drop=halfway, **options)
    assert report["best"]["name"] == "original"
    assert 2 < report["more_rows"]["dev_rows"] / report["rows"]["dev"] < 8


@slow
def test_a_target_out_of_reach_gives_the_fastest_model(trained, tmp_path, capsys):
    report = compress("seq-cls", tmp_path, True, target_speedup=500, time_budget="70s", **trained)
    assert not report["best"]["met"]
    assert "NOT MET" in capsys.readouterr().out
    assert report["best"]["speedup"] == max(model["speedup"] for model in report["candidates"]) > 2


def test_when_nothing_may_be_lost_it_gives_an_exact_model_and_says_why(trained, tmp_path):
    report = compress("seq-cls", tmp_path, strategy="auto", max_metric_drop=0, **trained)
    assert [model["made_by"] for model in report["candidates"]] == ["float graph"]
    assert report["best"]["made_by"] == "float graph"
    assert report["best"]["logit_error"] < 1e-4
    assert "no room for pruning" in report["search"]["outcome"]


@slow
def test_dynamic_scales_can_be_asked_for(trained, tmp_path):
    report = compress("seq-cls", tmp_path, target_speedup=1, activation_quantize_type="abs_max", **trained)
    assert (len(report["best"]["run_time_products"]), report["warnings"]) == (12, [])


def test_with_no_time_it_gives_the_original_and_says_why(trained, tmp_path):
    report = compress("seq-cls", tmp_path, True, strategy="auto", time_budget="0.5s", **trained)
    assert report["best"]["name"] == "uncompressed"
    assert "longer --time_budget" in report["search"]["outcome"]


@slow
@pytest.mark.parametrize(
    ("strategy", "written"),
    [
        ("prune+ptq+embeddings", "keep_flops_0.3/mse8_1/quant_emb"),
        ("prune+dynabert+qat", "keep_flops_0.3/width_mult_0.75/int8"),
    ],
)
def test_prune_combines_with_the_other_methods(trained, tmp_path, strategy, written):
    report = compress("seq-cls", tmp_path, strategy=strategy, keep_flops=0.3, max_steps=2, **QUICK_GRID, **trained)
    (found,) = (model for model in report["candidates"] if model["name"] == written)
    assert found["score"] > 95
    assert found["flops"] <= 0.35 * report["original"]["flops"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"strategy": "auto+ptq"}, "give it alone"),
        ({"time_budget": "30"}, "with its unit"),
        ({"time_budget": "0m"}, "above 0"),
        ({"keep_flops": 0}, "above 0"),
        ({"target_speedup": 3, "max_metric_drop": 2}, "leave one out"),
        ({"strategy": "prune", "input_infer_model_path": "model"}, "cannot train or prune"),
    ],
)
def test_bad_options_are_refused(tmp_path, capsys, options, said):
    assert status_of("seq-cls", output_dir=tmp_path, **options) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"time_budget": "0.02s"}, range(400, 1000)),
        ({"time_budget": "0.001s"}, [300]),
        ({"time_budget": "1s"}, [2000]),
        ({"time_budget": "0.02s", "max_eval_samples": 1500}, [1500]),
        ({"time_budget": "0.02s", "strategy": "ptq"}, [2000]),
    ],
)
def test_dev_and_test_are_sampled_to_what_the_budget_has_time_for(trained, tmp_path, options, rows):
    files = {f"{name}_file": write_sentiment(tmp_path / f"{name}.tsv", 2000, 7) for name in ("dev", "test")}
    assert status_of("seq-cls", output_dir=tmp_path / "out", dry_run=True, **trained | files, **options) == 0
    plan = json.loads((tmp_path / "out/plan.json").read_text())
    assert plan["dev"]["rows"] == plan["test"]["rows"] in rows


@slow
def test_a_task_with_no_cascade_scores_the_rows_that_its_pace_allows(question_answering, tmp_path, monkeypatch):
    (dev := tmp_path / "dev.txt").write_text("\n".join(f"what\t{text}" for text in sentences(1600, seed=1)))
    options = question_answering | {"dev_file": dev, "time_budget": "20s"}
    monkeypatch.setattr("compression_core.options.FLOPS", 1.0)  # at which there is time for the least, 300 rows

    def rows(name, batch_seconds, **more):
        monkeypatch.setattr("timeit.repeat", lambda *_, **__: [batch_seconds])
        status_of("qa", output_dir=tmp_path / name, **options, **more)
        return json.loads((tmp_path / name / "report.json").read_text())["rows"]["dev"]

    assert rows("slow", 100) == 300 < rows("middling", 0.5) < rows("fast", 0.01) == 1500
    assert rows("planned", 0.01, plan=tmp_path / "slow/auto/plan.json") == 300
