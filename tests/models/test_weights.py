"""Weight files of every kind, and what happens when weights and model do not fit."""

import json
import pickle
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle
import pytest
import tiny
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

from compression_core.errors import InputError
from compression_core.models.loading import load_model
from compression_core.models.model import weights_of
from compression_core.models.source import open_source
from compression_core.models.weights import as_float32, read_arrays
from compression_core.task import Head
from slimline.console import collected_warnings

# One state dict as `torch.save` writes it, in its zip format and in the one before.
SAMPLES = [Path(__file__).parent / "samples" / name for name in ("torch_zip.bin", "torch_legacy.bin")]
TAGGER = Head("TokenClassification", ("O", "B-X", "I-X"))


@pytest.fixture
def folder(tmp_path):
    return tiny.write_checkpoint(tmp_path)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path)


def without(part):
    return lambda weights: {name: array for name, array in weights.items() if part not in name}


def logits(folder):
    source = open_source(str(folder))
    return load_model(source)(tiny.encode(source, ["a great film"]))[0]


def test_shards(folder):
    wanted, weights = logits(folder), load_file(folder / "model.safetensors")
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file({name: weights[name] for name in places if places[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    np.testing.assert_array_equal(logits(folder), wanted)
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"model-1\.safetensors is missing"):
        logits(folder)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64])
def test_other_number_types_are_read_exactly(folder, dtype):
    rewrite(folder, lambda weights: {n: a.astype(dtype).astype(np.float32) for n, a in weights.items()})
    wanted = logits(folder)
    rewrite(folder, lambda weights: {name: array.astype(dtype) for name, array in weights.items()})
    np.testing.assert_array_equal(logits(folder), wanted)


def test_old_norm_names_buffers_and_a_pretraining_head_draw_no_warning(folder):
    def older(weights):
        weights |= {"bert.embeddings.position_ids": np.arange(9), "cls.predictions.bias": np.zeros(3)}
        return {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): a for n, a in weights.items()}

    wanted = logits(folder)
    rewrite(folder, older)
    with collected_warnings() as warnings:
        np.testing.assert_array_equal(logits(folder), wanted)
    assert warnings == []


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_pytorchs_formats(path):
    arrays, whole = read_arrays(path), np.arange(12).reshape(3, 4)
    np.testing.assert_array_equal(arrays["whole"], whole)
    np.testing.assert_array_equal(arrays["view"], whole.T[1:])
    assert as_float32(arrays["brain"]).tolist() == [1.5, -2.0]
    assert arrays["ids"].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_paddles_format(tmp_path, protocol):
    layer = paddle.nn.Linear(3, 2)
    paddle.save(layer.state_dict(), str(tmp_path / "a.pdparams"), protocol=protocol)
    np.testing.assert_equal(read_arrays(tmp_path / "a.pdparams"), weights_of(layer))


@pytest.mark.parametrize("file", ["model_state.pdparams", "legacy.bin", "zip.bin"])
def test_a_pickle_cannot_run_code(tmp_path, file):
    marker, path = tmp_path / "ran", tmp_path / file

    class MakesAFile:
        def __reduce__(self):
            return open, (str(marker), "w")

    pickled = pickle.dumps({"weight": MakesAFile()})
    path.write_bytes(pickled)
    if file == "zip.bin":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickled)
    with pytest.raises(InputError, match=rf"{file} holds more than weights \(_?io\.open\)"):
        read_arrays(path)
    assert not marker.exists()


def test_an_array_of_objects_is_refused(tmp_path):
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps({"weight": np.array([{}], object)}))
    with pytest.raises(InputError, match="an array of object"):
        read_arrays(tmp_path / "a.pdparams")


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_truncated_file_is_named(folder, kept):
    contents = {path.name: path.read_bytes() for path in (*SAMPLES, folder / "model.safetensors")}
    contents["a.pdparams"] = pickle.dumps({"weight": np.ones(99)})
    for name, content in contents.items():
        (folder / name).write_bytes(content[: int(len(content) * kept)])
        with pytest.raises(InputError, match=f"{name} is damaged"):
            read_arrays(folder / name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("classifier"), "lacks classifier.weight, classifier.bias"),
        (without("pooler"), "lacks bert.pooler.dense.weight"),
        (without("layer.1."), "lacks bert.encoder.layers.1.* and 10 more"),
        (without("word_embeddings"), "has no embeddings.word_embeddings.weight"),
        (lambda w: w | {"bert.encoder.layer.2.output.dense.bias": np.zeros(32)}, "no place for .*layers.2"),
        (lambda w: w | {"bert.pooler.dense.bias": np.zeros(5)}, r"dense.bias has the shape \(5,\)"),
        (lambda w: w | {"classifier.bias": np.zeros(2, np.int8)}, "stored as int8"),
    ],
)
def test_weights_that_do_not_fit_are_named(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(InputError, match=message):
        logits(folder)


def test_head_weights_that_go_unused_draw_a_warning(folder):
    rewrite(folder, lambda weights: weights | {"crf.transitions": np.zeros((2, 2))})
    with collected_warnings() as warnings:
        logits(folder)
    assert "has no place for crf.transitions" in warnings[0]


def test_a_head_that_the_config_does_not_name_is_refused(folder):
    source, config = open_source(folder), json.loads((folder / "config.json").read_text())
    name = config.pop("architectures")[0]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"has a trained head.*architectures"):
        open_source(folder)
    with pytest.raises(InputError, match="has a trained head"):  # as for weights that were not at hand
        load_model(replace(source, head_kind=None, config=source.config | {"architectures": []}), TAGGER)
    (folder / "config.json").write_text(json.dumps(config | {"init_class": name}))
    assert open_source(folder).head_kind == source.head_kind
    (folder / "config.json").write_text(json.dumps(config))
    rewrite(folder, without("classifier"))
    assert open_source(folder).head_kind is None


def test_a_new_head_follows_its_seed_and_leaves_the_rest(folder):
    source = open_source(str(folder))
    trained = weights_of(load_model(source).network)
    first, again, other = (weights_of(load_model(source, TAGGER, seed).network) for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first["classifier.weight"], other["classifier.weight"])
    np.testing.assert_equal(without("classifier")(first), without("classifier")(trained))


def test_a_new_head_still_needs_the_whole_stack(folder):
    rewrite(folder, without("layer.0.output.dense.bias"))
    with pytest.raises(InputError, match=r"lacks bert\.encoder\.layers\.0\.linear2\.bias"):
        load_model(replace(open_source(str(folder)), head_kind=None), TAGGER)


def test_loading_leaves_paddles_random_numbers_alone(folder):
    paddle.seed(7)
    wanted = paddle.rand([3]).numpy()
    paddle.seed(7)
    model = load_model(open_source(str(folder)), TAGGER)
    np.testing.assert_array_equal(paddle.rand([3]).numpy(), wanted)
    assert not any(layer.training for layer in model.network.sublayers(include_self=True))
