"""Timing the candidates, and the rule that selects one."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from compression_core import Feature, Output
from compression_core.batches import Signature
from slimline.candidates import candidate as choosing
from slimline.candidates.candidate import Candidate, choose
from slimline.runtime import timing
from slimline.runtime.timing import Speed, sample_workload, time_models

SIGNATURE = Signature(("input_ids", "attention_mask"), (Output("logits", "class"),), 0)


def selected(floor, **models):
    """Each model is (score, throughput, size) and, if it matters, its logit error."""
    candidates = [
        Candidate(name, Path(name), size, SimpleNamespace(score=score), *error)
        for name, (score, _, size, *error) in models.items()
    ]
    return choose(candidates, {name: Speed(1, model[1], 1) for name, model in models.items()}, floor).name


def test_the_fastest_within_the_floor_wins():
    assert selected(90, slow=(92, 100, 1), quick=(90, 200, 9), wrong=(89.9, 900, 1)) == "quick"


def test_within_five_per_cent_the_smallest_wins_and_then_the_most_faithful():
    assert selected(90, quick=(91, 200, 9), small=(90, 191, 5), smaller=(91, 189, 1)) == "small"
    assert selected(90, lucky=(92, 200, 5, 0.2), close=(91, 195, 5, 0.1)) == "close"
    assert selected(90, lucky=(92, 200, 10_000, 0.2), close=(91, 195, 10_009, 0.1)) == "close"


def test_a_model_that_loses_a_class_or_loses_on_joined_rows_does_not_win():
    sound = Candidate("sound", Path(), 1, SimpleNamespace(score=91))
    speeds = {"sound": Speed(1, 1, 1), "quick": Speed(1, 9, 1)}
    for flaw, name in ({}, "quick"), ({"lost_classes": ("rare",)}, "sound"), ({"joined_score": 89.9}, "sound"):
        assert choose([sound, replace(sound, name="quick", **flaw)], speeds, 90).name == name


def test_the_workload_spreads_full_sorted_batches_over_all_lengths():
    features = [Feature(0, {"input_ids": [1] * size}) for size in range(103, 0, -1)]
    everything = sample_workload(SIGNATURE, features, 10, None)
    assert [batch.inputs["input_ids"].shape for batch in everything.batches] == [(10, n) for n in range(13, 104, 10)]
    sample = sample_workload(SIGNATURE, features, 10, 1000)
    assert [batch.inputs["input_ids"].shape[1] for batch in sample.batches] == [33, 83]
    assert len(sample_workload(SIGNATURE, features[:3], 10, 1000).batches) == 1


def test_models_take_turns_and_one_slow_moment_is_ignored(monkeypatch):
    clock, calls = [0.0], []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def model(name, seconds_a_row):
        def run(inputs):
            calls.append(name)
            clock[0] += seconds_a_row * len(inputs["input_ids"]) + (100 if len(calls) == 4 else 0)

        return run

    workload = sample_workload(SIGNATURE, [Feature(0, {"input_ids": [1]})] * 32, 16, None)
    speeds = time_models({"a": model("a", 0.01), "b": model("b", 0.0025)}, workload, 3)
    assert calls[2:6] == ["a", "b", "b", "a"]
    assert (speeds["a"].throughput, speeds["b"].throughput) == pytest.approx((100, 400))
    assert speeds["a"].latency_ms == pytest.approx(10)

    three_rounds = len(calls)
    assert time_models({"a": model("a", 0.01), "b": model("b", 0.0025)}, workload, 5, enough=0.1).keys() == {"a", "b"}
    assert len(calls) == 2 * three_rounds


@pytest.mark.parametrize("batch_size", [1, 2])
def test_small_batches_are_timed_with_the_weights_in_the_cache(monkeypatch, batch_size):
    clock, latest = [0.0], [""]
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def model(name):
        def run(inputs):
            clock[0] += 0.001 * (len(inputs["input_ids"]) + (latest[0] != name))
            latest[0] = name

        return run

    workload = sample_workload(SIGNATURE, [Feature(0, {"input_ids": [1]})] * 64, batch_size, None)
    for speed in time_models({name: model(name) for name in "abc"}, workload, 1).values():
        assert 940 < speed.throughput < 1000  # one row in 16 pays for the cache
        assert batch_size > 1 or speed.throughput == pytest.approx(1000 / speed.latency_ms)


def test_models_that_do_the_same_work_share_a_time_and_the_fastest_of_many_are_timed_again(monkeypatch):
    races = []

    def race(runners, workload, rounds, enough):
        races.append((rounds, list(runners)))
        drift = len(races)
        return {
            name: Speed(drift, (1 if name == "original" else int(name.split()[1])) / drift, drift) for name in runners
        }

    monkeypatch.setattr(choosing, "OnnxRunner", lambda *_: None)
    monkeypatch.setattr(choosing, "time_models", race)
    original, *models = (
        Candidate(name, Path(name), len(name), SimpleNamespace(score=90), timing_key=name.split()[-1])
        for name in ["original", *(f"{size} {speed}" for speed in range(2, 12) for size in ("larger", "small"))]
    )
    speeds = choosing.time_candidates(Path(), original, models, 89, None, 1)
    assert races[-1] == (5, ["original", *(f"small {speed}" for speed in range(11, 3, -1))])
    assert speeds["larger 5"] == speeds["small 5"]
    for speed in (2, 11):  # from different races
        assert speeds[f"small {speed}"].throughput / speeds["original"].throughput == pytest.approx(speed)
