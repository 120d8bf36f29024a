"""`--input_infer_model_path`, on graphs that Slimline did not export."""

import json
import shutil

import numpy as np
import paddle
import pytest
from jobs import sentences, write_sentiment
from paddle import nn
from paddle.static import InputSpec
from runs import compress, predict, status_of
from tiny import vocabulary, write_checkpoint

from compression_core.models.model import seeded
from slimline.export.paddle_graph import predictor_runner
from slimline.graph_ptq.graph import load_graph

IDS = np.array([[2, 31, 36, 17, 3]])


class CustomNetwork(nn.Layer):
    """Of no family. One weight is stored transposed, one has no bias, and one layer is applied twice."""

    def __init__(self, labels=2, words=None, masked=True):
        super().__init__()
        self.embedding, self.norm, self.masked = nn.Embedding(words or len(vocabulary()), 32), nn.LayerNorm(32), masked
        self.shared, self.plain = nn.Linear(32, 32), nn.Linear(32, 64, bias_attr=False)
        self.flipped = self.create_parameter([labels, 64])

    def forward(self, keep, words):
        states = self.shared(paddle.tanh(self.shared(self.norm(self.embedding(words)))))
        keep = keep.astype("float32").unsqueeze(-1)
        keep = keep if self.masked else 0 * keep + 1
        pooled = (nn.functional.relu(self.plain(states)) * keep).sum(1) / keep.sum(1)
        return paddle.matmul(pooled, self.flipped, transpose_y=True)


def export(prefix, length=None, **settings):
    with seeded(0):
        network = CustomNetwork(**settings)
    specs = [InputSpec([None, length], "int64", name) for name in ("keep", "words")]
    paddle.jit.save(paddle.jit.to_static(network, input_spec=specs, full_graph=True), str(prefix))
    return prefix


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("inputs")
    folder = write_checkpoint(tmp_path / "tokenizer")
    (folder / "model.safetensors").unlink()
    (tmp_path / "dev.txt").write_text("\n".join(sentences(120)))
    return {
        "model_name_or_path": folder,
        "input_infer_model_path": export(tmp_path / "theirs/graph"),
        "train_file": write_sentiment(tmp_path / "train.tsv", 100),
        "dev_file": tmp_path / "dev.txt",
        "strategy": "ptq",
        "algo_list": "abs_max",
        "batch_size_list": 16,
        "max_logit_error": 9,
        "max_seq_length": 32,
    }


@pytest.fixture(scope="module")
def out(inputs, tmp_path_factory):
    """The output folder of a run with no further option."""
    compress("seq-cls", folder := tmp_path_factory.mktemp("run") / "out", **inputs)
    return folder


def logit_errors(out):
    return [candidate["logit_error"] for candidate in json.loads((out / "report.json").read_text())["candidates"]]


def logits(prefix, dtype="int64"):
    return predictor_runner(prefix, dtype, 1)({"words": IDS, "keep": 0 * IDS + 1})[0]


def integers(prefix):
    graph = load_graph(prefix)
    arrays = {name: np.array(graph.tensor(name)) for name in graph.scope.local_var_names()}
    return [array for _, array in sorted(arrays.items()) if array.dtype == np.int8]


@pytest.mark.parametrize(("layout", "embeddings", "dtype"), [(True, "per_row", "int64"), (False, "log", "int32")])
def test_a_custom_graph_is_quantized_and_served(inputs, tmp_path, capsys, layout, embeddings, dtype):
    out, given = tmp_path / "out", inputs["input_infer_model_path"]
    before = {file: file.read_bytes() for file in given.parent.iterdir()}
    options = {"strategy": "ptq embeddings", "onnx_format": layout, "embedding_quantize_type": embeddings}
    report = compress("seq-cls", out, **inputs | options, input_dtype=dtype)
    assert {file: file.read_bytes() for file in given.parent.iterdir()} == before
    assert len(report["candidates"]) == 4
    for candidate in report["candidates"]:
        assert 0 < candidate["logit_error"] < 0.2
        assert candidate["float_products"] == []
        assert candidate["parity"].keys() == {"paddle_inference", "jit_load", "executor", "onnxruntime"}
    assert [len(integers(out / "abs_max16_1" / name)) for name in ("int8", "quant_emb")] == [3, 4]
    assert b"MatMulIntegerToFloat" in (out / "best/model.onnx").read_bytes()
    np.testing.assert_allclose(logits(out / "dynamic/int8", dtype), logits(given), atol=0.05)
    assert predict(capsys, out, "--text", "the film was good")[0]["label"] in ("negative", "positive")


@pytest.mark.parametrize(
    "option",
    [
        {"round_type": "adaround"},
        {"bias_correction": True},
        pytest.param({"weight_quantize_type": "abs_max"}, marks=pytest.mark.slow),
        pytest.param({"activation_quantize_type": "abs_max"}, marks=pytest.mark.slow),
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_option_reaches_a_graph(inputs, out, tmp_path, option):
    error = compress("seq-cls", tmp_path / "out", **inputs | option | {"max_metric_drop": 5, "max_logit_error": 0.05})[
        "candidates"
    ][1]["logit_error"]
    assert error != logit_errors(out)[1]
    assert error < 0.2


def test_a_graph_is_scored_against_labels(inputs, tmp_path):
    report = compress("seq-cls", tmp_path / "out", **inputs | {"dev_file": write_sentiment(tmp_path / "d.tsv", 40, 1)})
    assert report["scored_against"] == "labels"
    assert report["best"]["logit_error"] < 0.2


def test_sensitive_matmuls_of_a_graph_stay_float(inputs, out, tmp_path):
    error = logit_errors(out)[0]
    partial = compress("seq-cls", tmp_path / "some", **inputs | {"max_logit_error": 0.6 * error})["candidates"][0]
    assert partial["float_products"]
    assert partial["logit_error"] < 0.8 * error


def test_our_own_export_of_a_tagger(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(sentences(60)))
    model = write_checkpoint(tmp_path / "model", head="TokenClassification", labels=("O", "B-PER", "I-PER"))
    given = {"model_name_or_path": model, "train_file": tmp_path / "text.txt", "max_seq_length": 32}
    compress("token-cls", tmp_path / "first", **given, do_eval=True)
    given |= {"input_infer_model_path": tmp_path / "first/model", "strategy": "ptq", "batch_size_list": 4}
    report = compress("token-cls", tmp_path / "out", **given, algo_list="mse", max_logit_error=9)
    assert all(0 < candidate["logit_error"] < 0.2 for candidate in report["candidates"])
    scales = json.loads((tmp_path / "out/mse4_1/int8.scales").read_text())
    assert len(scales["inputs"]) == 2 * 4 + 1  # Q, K and V share an input, and the head is a matmul too
    assert scales["smoothed"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"labels": 3}, "with 2 labels"),
        ({"length": 32}, "free batch and length axes"),
        ({"masked": False}, "depends on a batch's padding"),
        ({"words": 20}, "tokenizer"),
    ],
)
def test_a_graph_that_does_not_suit_the_task_is_refused(inputs, tmp_path, capsys, settings, cause):
    inputs = inputs | {"input_infer_model_path": export(tmp_path / "unsuited", **settings)}
    assert status_of("seq-cls", output_dir=tmp_path / "out", **inputs) == 2
    assert cause in capsys.readouterr().err


def test_bad_files_and_combinations_are_refused(inputs, out, tmp_path, capsys):
    def refusal(**changes):
        assert status_of("seq-cls", **{"output_dir": tmp_path / "refused"} | inputs | changes) == 2
        return capsys.readouterr().err

    assert "cannot train" in refusal(strategy="dynabert ptq")
    assert "cannot train" in refusal(strategy="qat")
    assert "absent.json: no such file" in refusal(input_infer_model_path=tmp_path / "absent")
    shutil.copytree(out, earlier := tmp_path / "earlier")
    again = {"output_dir": earlier, "overwrite_output_dir": True}
    assert "already quantised" in refusal(input_infer_model_path=out / "dynamic/int8", **again)
    assert (earlier / "best/model.onnx").read_bytes() == (out / "best/model.onnx").read_bytes()
    assert "would replace" in refusal(input_infer_model_path=out / "model", output_dir=out, overwrite_output_dir=True)
    shutil.copyfile(out / "model.json", tmp_path / "short.json")
    (tmp_path / "short.pdiparams").write_bytes((out / "model.pdiparams").read_bytes()[:2000])
    assert "cannot load it" in refusal(input_infer_model_path=tmp_path / "short")
