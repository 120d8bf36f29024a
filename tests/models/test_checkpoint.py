"""Saving and reloading our own checkpoints."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle
import pytest
import tiny
from paddle import nn

from compression_core.errors import InputError
from compression_core.models.checkpoint import save_checkpoint
from compression_core.models.encoder import Encoder
from compression_core.models.families import HEAD_KINDS
from compression_core.models.loading import load_model
from compression_core.models.model import weights_of
from compression_core.models.source import open_source
from compression_core.task import Head

TEXTS = ["a great film", ("who lives in paris?", "anna")]


def uneven(model):
    """Return the model with a random stack in which one layer has no heads and another no neurons."""
    shape = replace(model.config, heads=(3, 0, 1), neurons=(0, 24, 8))
    random = np.random.default_rng(0)
    zeros = weights_of(Encoder(shape))
    return model.with_encoder(shape, {n: random.normal(0, 0.5, a.shape).astype("f4") for n, a in zeros.items()})


def saved(model, folder):
    folder.mkdir()
    save_checkpoint(model, folder)
    return folder


@pytest.mark.parametrize("head", HEAD_KINDS)
@pytest.mark.parametrize("family", tiny.CLASSES)
def test_an_uneven_model_reloads(tmp_path, family, head):
    model = uneven(tiny.tiny_model(tmp_path, family, head, ("好", "bad", "dull")))
    source = open_source(str(saved(model, tmp_path / "saved")))
    for field in ("family", "input_names", "pad_token_id", "max_length", "head_kind", "labels"):
        assert getattr(source, field) == getattr(model.source, field)
    assert source.encoder_config == model.config
    reloaded = load_model(source)
    np.testing.assert_equal(reloaded(tiny.encode(source, TEXTS)), model(tiny.encode(model.source, TEXTS)))


@pytest.mark.slow
def test_a_fresh_process_reloads_it_beside_exported_files_without_paddlenlp(tmp_path):
    model = uneven(tiny.tiny_model(tmp_path, problem_type="multi_label_classification"))
    folder = saved(model, tmp_path / "saved")
    for name in ("model.json", "model.pdiparams", "model.onnx"):
        (folder / name).write_text("exported")
    (folder / "int8").mkdir()
    script = f"""
import json, sys, tiny
sys.modules.update(dict.fromkeys(["paddlenlp", *(name for name in sys.modules if name.startswith("paddlenlp."))]))
from compression_core.models.loading import load_model
from compression_core.models.source import open_source
source = open_source(sys.argv[1])
logits = load_model(source)(tiny.encode(source, {TEXTS!r}))[0]
print(json.dumps([source.problem_type, logits.tolist()]))
"""
    printed = subprocess.check_output([sys.executable, "-c", script, folder], cwd=Path(tiny.__file__).parent)
    problem_type, logits = json.loads(printed.splitlines()[-1])
    assert problem_type == "multi_label_classification"
    np.testing.assert_allclose(logits, model(tiny.encode(model.source, TEXTS))[0], atol=1e-6)


def test_paddle_reads_the_weights(tmp_path):
    model = tiny.tiny_model(tmp_path)
    state = paddle.load(str(saved(model, tmp_path / "saved") / "model_state.pdparams"), return_numpy=True)
    np.testing.assert_equal(state, weights_of(model.network))


def test_a_newer_format_is_refused(tmp_path):
    path = saved(tiny.tiny_model(tmp_path), tmp_path / "saved") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match=r"format_version 2.*upgrade"):
        open_source(str(path.parent))


class TwoOutputs(nn.Layer):
    def __init__(self, bare):
        super().__init__()
        self.backbone = bare
        self.layer = nn.LayerList([nn.Linear(bare.config.hidden_size, size) for size in (2, 5)])

    def forward(self, **inputs):
        states, pooled = self.backbone(**inputs)
        return self.layer[0](pooled), self.layer[1](states)


def test_a_custom_head_is_seeded_saved_and_reloaded(tmp_path):
    head = Head("TwoOutputs", ("a", "b"), build=TwoOutputs, settings={"slots": ["O", "B-x"]})
    bare = open_source(str(tiny.write_checkpoint(tmp_path / "bare", head=None)))
    model, inputs = load_model(bare, head, seed=3), tiny.encode(bare, TEXTS)
    np.testing.assert_equal(load_model(bare, head, seed=3)(inputs), model(inputs))
    source = open_source(str(saved(model, tmp_path / "saved")))
    assert (source.head_kind, source.labels, source.head_settings) == (head.kind, head.labels, head.settings)
    np.testing.assert_equal(load_model(source, head, seed=4)(inputs), model(inputs))
    tagger = load_model(source, Head("TokenClassification", ("O", "B-x")))
    np.testing.assert_equal(weights_of(tagger.network.bert), weights_of(model.network.backbone))
    with pytest.raises(InputError, match=r'"TwoOutputs" is not a built-in head.*`build`'):
        load_model(source)
