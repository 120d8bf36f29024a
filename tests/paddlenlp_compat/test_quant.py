"""`Trainer.quant`: single stages on exported models."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from paddlenlp.transformers import export_model
from trainers import classifier_trainer

from slimline import InputError
from slimline.runtime.session import OnnxRunner

IDS = np.array([[2, 31, 36, 17, 3]])


def logits(path):
    return OnnxRunner(path, 1)({"input_ids": IDS, "attention_mask": 0 * IDS + 1, "token_type_ids": 0 * IDS})[0]


@pytest.mark.slow
def test_stages_one_by_one_give_what_one_run_does(tmp_path):
    out, whole = tmp_path / "out", tmp_path / "whole"
    classifier_trainer(
        tmp_path, strategy="dynabert ptq embeddings", output_dir=str(whole), max_logit_error=9
    ).compress()
    classifier_trainer(tmp_path, strategy="dynabert").compress()
    base = out / "width_mult_0.5"

    folders = classifier_trainer(tmp_path, max_logit_error=9).quant(base, "ptq")
    assert folders == [str(base / "dynamic"), str(base / "abs_max4_1")]
    # A new trainer with other options knows of the quantisation spec only what is stored beside the export.
    classifier_trainer(tmp_path, weight_quantize_type="abs_max").quant(f"{folders[1]}/int8", "embeddings")

    scales = [json.loads((run / "width_mult_0.5/abs_max4_1/int8.scales").read_text()) for run in (out, whole)]
    thresholds = [[how["threshold"] for how in found["inputs"].values()] for found in scales]
    assert thresholds[0][:4] == pytest.approx(thresholds[1][:4], rel=1e-4)
    for name in ("int8.onnx", "quant_emb.onnx"):
        place = Path("width_mult_0.5", "abs_max4_1", name)
        np.testing.assert_allclose(logits(out / place), logits(whole / place), atol=0.1)
        assert str(place) in json.loads((out / "manifest.json").read_text())["files"]
    assert (out / "best" / "model.onnx").is_file()


@pytest.mark.parametrize(
    ("dtype", "names"), [("int64", (None, None)), pytest.param("int32", ("x", "y"), marks=pytest.mark.slow)]
)
def test_the_users_own_export(tmp_path, dtype, names):
    trainer, folder = classifier_trainer(tmp_path), tmp_path / "exported"
    export_model(trainer.model, [InputSpec([None, None], dtype, name) for name in names], str(folder))
    graph = (folder / "model.json").read_bytes()
    assert trainer.quant(folder / "model", "embeddings") == [str(folder)]
    assert (folder / "quant_emb.pdiparams").stat().st_size < (folder / "model.pdiparams").stat().st_size
    assert (folder / "model.json").read_bytes() == graph

    other = classifier_trainer(tmp_path)
    other.model.classifier.bias.set_value(paddle.to_tensor([5.0, 0.0]))
    written = Path(other.quant(folder, "ptq")[0], "int8.onnx")  # of the graph, and not of this trainer's model
    np.testing.assert_allclose(logits(written), logits(folder / "quant_emb.onnx"), atol=0.1)


def test_qat_trains_a_copy_and_writes_beside_the_users_files(tmp_path):
    trainer, folder = classifier_trainer(tmp_path), tmp_path / "trained"
    folder.mkdir()
    (folder / "model.json").write_text("mine")
    before = {name: tensor.numpy() for name, tensor in trainer.model.state_dict().items()}
    assert trainer.quant(folder, "qat") == [str(folder)]
    assert np.isfinite(logits(folder / "int8.onnx")).all()
    assert any(name.endswith("input_bound") for name in paddle.load(str(folder / "best_quant.pdparams")))
    assert (folder / "model.json").read_text() == "mine"
    assert all(np.array_equal(tensor, before[name]) for name, tensor in trainer.model.state_dict().items())


@pytest.mark.slow
def test_compress_quantizes_the_graph_that_the_arguments_name(tmp_path):
    trainer = classifier_trainer(tmp_path, strategy="ptq", input_infer_model_path=str(tmp_path / "exported/model"))
    export_model(trainer.model, [InputSpec([None, None], "int64") for _ in range(2)], str(tmp_path / "exported"))
    assert [found["name"] for found in trainer.compress()["candidates"]] == ["dynamic/int8", "abs_max4_1/int8"]


def test_bad_requests(tmp_path):
    trainer = classifier_trainer(tmp_path)
    with pytest.raises(InputError, match="no stage 'dynabert'"):
        trainer.quant(tmp_path, "dynabert")
    with pytest.raises(InputError, match=r"model\.json: no such file"):
        trainer.quant(tmp_path, "ptq")
    for name in ("model.json", "model.pdiparams"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="cannot load it"):
        trainer.quant(tmp_path, "ptq")
