"""Models and changes of score in plain words."""

import pytest

from slimline.report.wording import describe_change, describe_interval, describe_model, describe_models

ORIGINAL = {"name": "original", "path": "model.onnx", "heads": [2, 2], "neurons": [8, 8], "flops": 1000}
MATMULS = [f"layers.{layer}.{name}" for layer in (0, 1) for name in ("qkv", "attention_out", "ffn_in", "ffn_out")]
INT8 = {"float_products": [], "run_time_products": []}


def model(name, **entries):
    return ORIGINAL | {"name": name, "path": f"{name}.onnx"} | entries


@pytest.mark.parametrize(
    ("described", "words"),
    [
        (ORIGINAL, "original"),
        (model("quant_emb"), "float with INT8 embeddings"),
        (model("auto/4/quant_emb", **INT8, heads=[1, 1], flops=410), "INT8, 41% of the FLOPs"),
        (model("auto/5/model", heads=[0, 0], flops=4), "float, under 1% of the FLOPs"),
        (
            model("auto/6/model", tokens=[1, 0.5], flops=700, made_by="auto/5/model, distilled"),
            "float, 70% of the FLOPs, token pruning, distilled",
        ),
        ({"path": "cascade/model.onnx", "stages": ["a", "b"]}, "cascade of 2 models"),
    ],
)
def test_a_model_is_described_by_how_it_differs_from_the_original(described, words):
    assert describe_model(described, ORIGINAL) == words


def test_int8_models_are_told_apart_by_what_they_do_not_all_share():
    expected = {
        "dynamic/int8": "INT8, dynamic scales",
        "dynamic/quant_emb": "INT8, dynamic scales, INT8 embeddings",
        "mse4_1/int8": "INT8, static scales (mse on 4 rows)",
        "abs_max8_2/int8": "INT8, static scales (abs_max on 2x8 rows)",
        "KL4_0/int8": "INT8, static scales (KL on all rows)",
        "int8": "INT8, static scales, QAT",
    }
    report = {"original": ORIGINAL, "candidates": [model(name, **INT8) for name in expected]}
    assert describe_models(report) == {"original": "original"} | expected

    report["candidates"] = [
        model(f"auto/{count}/quant_emb", float_products=[], run_time_products=MATMULS[:count]) for count in (1, 8)
    ]
    assert [*describe_models(report).values()] == ["original", "INT8, static scales", "INT8, dynamic scales"]


@pytest.mark.parametrize(
    ("drop", "interval", "change", "bounds"),
    [
        (-0.62, (-1.5, 0.3), "0.62 points better", "0.30 worse to 1.50 better"),
        (0.62, (-0.3, 1.5), "0.62 points worse", "0.30 better to 1.50 worse"),
        (-2, (-3, -1), "2.00 points better", "1.00 to 3.00 better"),
        (2, (0, 3), "2.00 points worse", "0.00 to 3.00 worse"),
        (0.001, (0, 5), "the same score", "5.00 worse to 0.00"),
    ],
)
def test_the_interval_runs_in_the_direction_of_the_change(drop, interval, change, bounds):
    assert (describe_change(drop), describe_interval(drop, interval)) == (change, bounds)
