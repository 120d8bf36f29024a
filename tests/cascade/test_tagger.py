"""A tagger's cascade: its confidence and its graph."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from jobs import dev_features, make_data
from tiny import tiny_model

from compression_core.quantization.spec import QuantizationSpec
from slimline.candidates.route import Route, row_confidences
from slimline.cascade.graph import cascade_graph
from slimline.export.exporter import ModelExporter
from slimline.runtime.session import OnnxRunner, open_graph


def test_confidence_is_the_mean_over_the_tokens_of_which_the_ignored_count_as_one():
    rows = [np.log([[0.5, 0.5], [0.9, 0.1], [0.3, 0.7]]), np.log([[0.6, 0.4]])]
    ids = [[7, 8, 9], [8]]
    assert row_confidences(rows, ids, 1) == pytest.approx([0.7, 0.6])
    assert row_confidences(rows, ids, 1, ignored_ids=(7,)) == pytest.approx([2.6 / 3, 0.6])


@pytest.mark.parametrize(("input_dtype", "ignored_ids"), [("int64", (2, 3, 9, 12)), ("int32", ())])
def test_the_graph_gives_each_sentence_the_tags_of_its_own_stage_in_any_batch(tmp_path, input_dtype, ignored_ids):
    runners = {}
    for layers in (1, 2):
        model = tiny_model(tmp_path, head="TokenClassification", labels=("O", "B-X", "I-X"), layers=layers, seed=layers)
        data = make_data(model, input_dtype=input_dtype)
        features, signature = dev_features(data), data.signature
        saved = ModelExporter(model, data, features).save(tmp_path / str(layers), QuantizationSpec(), onnx_only=True)
        runners[Path(f"{layers}.onnx")] = saved.runner
    first, last = ([row for (row,) in signature.run(runner, features, 1)] for runner in runners.values())
    confidences = row_confidences(first, [feature.inputs["input_ids"] for feature in features], 2, ignored_ids)
    route = Route(tuple(runners), (2, 1), 0, ignored_ids=ignored_ids)
    middles = (np.sort(confidences)[1:] + np.sort(confidences)[:-1]) / 2
    for threshold in (0, *middles[[0, 7, -1]], 1):
        route = replace(route, threshold=threshold)
        expected = np.vstack([a if c > threshold else b for a, b, c in zip(first, last, confidences, strict=True)])
        served = OnnxRunner(cascade_graph(route, tmp_path).SerializeToString(), 1)
        for runner, size in ((served, 16), (served, 1), (route.reference(runners.get), 16)):
            found = np.vstack([row for (row,) in signature.run(runner, features, size)])
            np.testing.assert_allclose(found, expected, atol=1e-4)
    (tmp_path / "cascade.onnx").write_bytes(cascade_graph(route, tmp_path, with_exits=False).SerializeToString())
    _, exits = open_graph(tmp_path / "cascade.onnx", 1, with_exits=True)(signature.collate(features).inputs)
    assert exits.tolist() == [1] * len(features)
    lengths = [len(feature.inputs["input_ids"]) for feature in features]
    route = replace(route, threshold=0, max_length=sorted(lengths)[8])
    expected = np.vstack([a if n <= route.max_length else b for a, b, n in zip(first, last, lengths, strict=True)])
    for runner in OnnxRunner(cascade_graph(route, tmp_path).SerializeToString(), 1), route.reference(runners.get):
        np.testing.assert_allclose(np.vstack([r for (r,) in signature.run(runner, features, 16)]), expected, atol=1e-4)
