"""`Trainer.quant`: single stages on exported models."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from paddlenlp.transformers import export_model
from trainers import classifier_trainer

from compression_core.serving.runtime import OnnxRunner
from slimline import InputError

IDS = np.array([[2, 31, 36, 17, 3]])


def logits(path):
    return OnnxRunner(path, 1)({"input_ids": IDS, "attention_mask": 0 * IDS + 1, "token_type_ids": 0 * IDS})[0]


def test_stages_one_by_one_give_what_one_run_does(tmp_path):
    out, whole = tmp_path / "out", tmp_path / "whole"
    classifier_trainer(tmp_path, strategy="dynabert ptq embeddings", output_dir=str(whole)).compress()
    classifier_trainer(tmp_path, strategy="dynabert").compress()
    base = out / "width_mult_0.5"

    folders = classifier_trainer(tmp_path).quant(base, "ptq")
    assert folders == [str(base / "dynamic"), str(base / "abs_max4_1")]
    # A new trainer with other options knows of the plan only what is stored beside the export.
    classifier_trainer(tmp_path, weight_limit=127).quant(f"{folders[1]}/int8", "embeddings")

    for name in ("int8.onnx", "quant_emb.onnx"):
        place = Path("width_mult_0.5", "abs_max4_1", name)
        np.testing.assert_allclose(logits(out / place), logits(whole / place), atol=1e-5)
        assert str(place) in json.loads((out / "manifest.json").read_text())["files"]
    assert (out / "best" / "model.onnx").is_file()


@pytest.mark.parametrize(("dtype", "names"), [("int64", (None, None)), ("int32", ("x", "y"))])
def test_the_users_own_export(tmp_path, dtype, names):
    trainer, folder = classifier_trainer(tmp_path), tmp_path / "exported"
    export_model(trainer.model, [InputSpec([None, None], dtype, name) for name in names], str(folder))
    graph = (folder / "model.json").read_bytes()
    assert trainer.quant(folder / "model", "embeddings") == [str(folder)]
    assert (folder / "quant_emb.pdiparams").stat().st_size < (folder / "model.pdiparams").stat().st_size
    assert (folder / "model.json").read_bytes() == graph

    other = classifier_trainer(tmp_path)
    other.model.classifier.bias.set_value(paddle.to_tensor([0.1, 0.0]))
    with pytest.raises(InputError, match="without its source"):
        other.quant(folder, "ptq")
    assert not (folder / "dynamic").exists()


def test_bad_requests(tmp_path):
    trainer = classifier_trainer(tmp_path)
    with pytest.raises(InputError, match="no stage 'qat'"):
        trainer.quant(tmp_path, "qat")
    with pytest.raises(InputError, match=r"model\.json: no such file"):
        trainer.quant(tmp_path, "ptq")
    for name in ("model.json", "model.pdiparams"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="cannot load it"):
        trainer.quant(tmp_path, "ptq")
