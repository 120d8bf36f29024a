"""Graphs for long rows, which run a batch a few rows at a time."""

import json

import numpy as np
import onnx
import pytest
from jobs import OUTPUTS, assert_equal, sentences
from peers import python
from runs import compress, predict
from tiny import tiny_model, write_checkpoint

from compression_core.batches import Signature, text_batches
from compression_core.pruning.pruner import Pruner
from compression_core.quantization.ptq import quantize
from slimline.export.onnx_builder import nested
from slimline.export.onnx_files import copy_graph
from slimline.export.onnx_graph import OnnxWriter
from slimline.runtime.session import OnnxRunner

TEXTS = [" ".join(sentences(count, seed=count)) for count in (3, 40, 1, 25, 9, 9, 33, 2, 18, 12, 30, 5)]


def operators(path):
    return [node.op_type for node in nested(onnx.load(path).graph.node)]


@pytest.mark.parametrize("head", OUTPUTS)
def test_rows_in_any_order_and_padded_on_either_side_get_what_they_get_at_once(tmp_path, head):
    model = tiny_model(tmp_path, head=head, layers=3)
    (batch,) = batches = text_batches(model, TEXTS)
    model = Pruner(model, OUTPUTS[head], batches).prune({}, token_shares={1: 0.7})
    spec, paths = quantize(model, batches), {length: tmp_path / f"{length}.onnx" for length in (20, 120)}
    for length, path in paths.items():
        OnnxWriter(model, Signature.of(model), mean_length=length).optimized(spec).save(tmp_path / "model.onnx")
        copy_graph(tmp_path / "model.onnx", path, {})
    assert [operators(path).count("Loop") for path in paths.values()] == [0, 1]
    at_once, looped = (OnnxRunner(path, 1) for path in paths.values())
    order = np.random.default_rng(0).permutation(len(TEXTS))
    inputs = {name: rows[order] for name, rows in batch.inputs.items()}
    for rows in inputs.values():
        rows[0] = np.roll(rows[0], -batch.lengths[order[0]])
    real = slice(None) if head == "SequenceClassification" else inputs["attention_mask"] > 0
    for found, expected in zip(looped(inputs), at_once(inputs), strict=True):
        assert_equal(found[real], expected[real])
    assert len(looped({name: rows[:0] for name, rows in inputs.items()})[0]) == 0


def test_a_cascade_of_them_runs_on_the_oldest_runtime(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("\n".join(" ".join(sentences(10, seed)) for seed in range(60)))
    stages = [write_checkpoint(tmp_path / str(layers), layers=layers, seed=layers) for layers in (1, 2)]
    options = {"cascade_model_name_or_path": ";".join(map(str, stages)), "confidence_threshold": 1, "threads": 1}
    compress("cascade", tmp_path / "out", train_file=text, dev_file=text, max_metric_drop=100, **options)
    assert "Loop" in operators(tmp_path / "out/best/model.onnx")
    (answer,) = predict(capsys, tmp_path / "out", "--text", TEXTS[0])
    code = """import numpy as np, onnxruntime, sys, tokenizers
ids = np.array([tokenizers.Tokenizer.from_file("tokenizer.json").encode(sys.argv[1]).ids])
feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
odds = np.exp(onnxruntime.InferenceSession("model.onnx").run(["logits"], feed)[0])
print(odds.max() / odds.sum())"""
    printed = python(None, "-c", code, TEXTS[0], before="oldest", cwd=tmp_path / "out/best")
    assert json.loads(printed) == pytest.approx(answer["score"], abs=1e-3)
