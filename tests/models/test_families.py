"""Every family and head against its reference implementation."""

import json
import shutil

import numpy as np
import onnxruntime
import paddle
import pytest
import tiny
from paddlenlp import transformers
from safetensors.numpy import load_file, save_file

from compression_core.batches import Signature
from compression_core.errors import InputError
from compression_core.models.checkpoint import save_checkpoint
from compression_core.models.families import BERT_NAMES, FAMILIES, HEAD_KINDS, Family, register_family
from compression_core.models.loading import load_model
from compression_core.models.model import set_training, weights_of
from compression_core.models.source import open_source
from compression_core.task import Head, Output
from slimline.export.onnx_graph import OnnxWriter

TEXTS = ["good", ("who lives in paris?", "anna lives in paris, and tom in london.")]
OUTPUTS = {
    "SequenceClassification": (Output("logits", "class"),),
    "TokenClassification": (Output("logits", "token"),),
    "QuestionAnswering": (Output("start_logits", "position"), Output("end_logits", "position")),
}

# The last two values of the first output for the ids below, from `transformers` 4.57 on `tiny`'s weights.
IDS, TYPES = [2, 31, 36, 3, 17, 40, 3], [0, 0, 0, 0, 1, 1, 1]
FROM_TRANSFORMERS = {
    "bert": ([0.724304, -1.100791], [0.041984, 0.21373], [0.39815, 0.041984]),
    "distilbert": ([-0.130988, 0.279701], [0.101271, 1.632428], [-0.53883, 0.101271]),
    "roberta": ([-0.590887, 1.097147], [0.760711, -0.908481], [-0.67085, 0.760711]),
    "xlm-roberta": ([-0.590887, 1.097147], [0.760711, -0.908481], [-0.67085, 0.760711]),
    "ernie": ([-0.044936, 0.324086], [-1.960775, -1.100408], [-1.90265, -1.960775]),
    "electra": ([0.557511, -0.186429], [1.102971, -0.43], [1.338344, 1.102971]),
}

# Likewise for published models: the ids of PAIR, and the last values of the logits or of the last layer.
PAIR = ("Who lives in Paris?", "Anna does.")
UNCASED_IDS = [101, 2040, 3268, 1999, 3000, 1029, 102, 4698, 2515, 1012, 102]
PUBLISHED = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (UNCASED_IDS, [1.7117, -1.3179]),
    "cross-encoder/ms-marco-MiniLM-L6-v2": (UNCASED_IDS, [-9.4168]),
    "google/bert_uncased_L-2_H-128_A-2": (UNCASED_IDS, [-2.3261, -2.0384, -0.1853, 0.4959]),
}

PADDLENLP_SETTINGS = {
    "Bert": {},
    "DistilBert": {},
    "Roberta": {"layer_norm_eps": 1e-5},
    "XLMRoberta": {"pad_token_id": 0},
    "Ernie": {"use_task_id": True, "task_id": 1, "pool_act": "relu"},
    "Electra": {"embedding_size": 16, "hidden_act": "relu"},
    "TinyBert": {"fit_size": 8, "pool_act": "linear"},
    "PPMiniLM": {"hidden_act": "relu"},
}


@pytest.mark.parametrize("head", HEAD_KINDS)
@pytest.mark.parametrize("family", FROM_TRANSFORMERS)
def test_logits_match_transformers(tmp_path, family, head):
    model = tiny.tiny_model(tmp_path, family, head)
    inputs = {"input_ids": IDS, "attention_mask": [1] * len(IDS), "token_type_ids": TYPES}
    outputs = model({name: np.array([inputs[name]]) for name in model.source.input_names})
    assert len(outputs) == (2 if head == "QuestionAnswering" else 1)
    wanted = FROM_TRANSFORMERS[family][HEAD_KINDS.index(head)]
    np.testing.assert_allclose(outputs[0].ravel()[-2:], wanted, atol=5e-6)


@pytest.mark.parametrize("head", HEAD_KINDS)
@pytest.mark.parametrize("family", tiny.CLASSES)
def test_padding_changes_no_real_logit(tmp_path, family, head):
    model = tiny.tiny_model(tmp_path, family, head)
    alone, padded = (model(tiny.encode(model.source, texts))[0][0] for texts in (TEXTS[:1], TEXTS))
    np.testing.assert_allclose(padded[: len(alone)], alone, atol=1e-5)


@pytest.mark.parametrize("family", tiny.CLASSES)
def test_the_longest_input_fits_the_position_table(tmp_path, family):
    model = tiny.tiny_model(tmp_path, family, layers=1)
    assert model.source.max_length == tiny.POSITIONS
    inputs = tiny.encode(model.source, ["good " * (tiny.POSITIONS - 2)])
    assert np.isfinite(model(inputs)[0]).all()


@pytest.mark.parametrize("head", HEAD_KINDS)
@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "ernie", "electra"])
def test_it_converts_to_onnx_with_free_axes(tmp_path, family, head):
    model = tiny.tiny_model(tmp_path, family, head)
    signature = Signature(model.source.input_names, OUTPUTS[head], model.source.pad_token_id)
    session = onnxruntime.InferenceSession(OnnxWriter(model, signature).baseline().serialised())
    inputs = tiny.encode(model.source, TEXTS)
    real = inputs["attention_mask"] > 0 if OUTPUTS[head][0].per_position else slice(None)
    for found, wanted in zip(session.run(None, inputs), model(inputs), strict=True):
        np.testing.assert_allclose(found[real], wanted[real], atol=1e-4)


def paddlenlp_checkpoint(folder, classes, head, **saving):
    """Save a random model with PaddleNLP itself, and return it."""
    tokens = tiny.vocabulary()
    config = getattr(transformers, f"{classes}Model").config_class(
        vocab_size=len(tokens), hidden_size=32, num_hidden_layers=2, num_attention_heads=4,
        intermediate_size=64, initializer_range=0.2, num_labels=2 if head == "QuestionAnswering" else 3,
        **PADDLENLP_SETTINGS[classes],
    )  # fmt: skip
    network = getattr(transformers, f"{classes}For{head}")(config)
    for layer in network.sublayers(include_self=True):
        layer.training = False
    network.save_pretrained(str(folder), **saving)
    (folder / "vocab.txt").write_text("\n".join(tokens))
    return network


def assert_same_logits(folder, network):
    source = open_source(str(folder))
    model = load_model(source)
    inputs = tiny.encode(source, TEXTS[1:])
    wanted = network(**{name: paddle.to_tensor(array) for name, array in inputs.items()})
    wanted = [wanted] if isinstance(wanted, paddle.Tensor) else wanted
    np.testing.assert_allclose(model(inputs), [logits.numpy() for logits in wanted], atol=2e-5)
    return source


@pytest.mark.parametrize(
    ("classes", "head"),
    [
        (classes, head)
        for classes in PADDLENLP_SETTINGS
        for head in HEAD_KINDS
        if hasattr(transformers, f"{classes}For{head}")
    ],
)
def test_logits_match_paddlenlp(tmp_path, classes, head):
    assert assert_same_logits(tmp_path, paddlenlp_checkpoint(tmp_path, classes, head)).head_kind == head


@pytest.mark.parametrize("classes", ["Ernie", "XLMRoberta"])
def test_paddlenlps_safetensors_keep_paddles_layout(tmp_path, classes):
    network = paddlenlp_checkpoint(tmp_path, classes, "SequenceClassification", safe_serialization=True)
    assert assert_same_logits(tmp_path, network).weight_files() == [tmp_path / "model.safetensors"]


def test_paddlenlps_legacy_config(tmp_path):
    network = paddlenlp_checkpoint(tmp_path, "Ernie", "SequenceClassification")
    config = json.loads((tmp_path / "config.json").read_text())
    keys = [key for key in config if key.endswith(("_size", "_layers", "_heads", "task_id"))]
    bare = {"init_class": "ErnieModel", **{key: config[key] for key in keys}}
    legacy = {"init_class": "ErnieForSequenceClassification", "init_args": [bare], "num_classes": 3}
    (tmp_path / "model_config.json").write_text(json.dumps(legacy))
    (tmp_path / "config.json").unlink()
    assert assert_same_logits(tmp_path, network).labels == ("LABEL_0", "LABEL_1", "LABEL_2")


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_match_transformers(name):
    source = tiny.published(name, weights=True)
    ids, wanted = PUBLISHED[name]
    inputs = tiny.encode(source, [PAIR])
    assert inputs["input_ids"].tolist() == [ids]
    model = load_model(source, tiny.head_of(source))
    if source.head_kind:
        found = model(inputs)[0]
    else:
        found = model.network.bert(**{key: paddle.to_tensor(array) for key, array in inputs.items()})[0]
    np.testing.assert_allclose(np.array(found).ravel()[-len(wanted) :], wanted, atol=2e-4)


@pytest.mark.parametrize("head", HEAD_KINDS)
def test_without_a_head_the_trained_one_is_loaded(tmp_path, head):
    source = open_source(tiny.write_checkpoint(tmp_path, head=head))
    assert load_model(source).head == tiny.head_of(source)
    with pytest.raises(InputError, match="has no trained head"):
        load_model(open_source(tiny.write_checkpoint(tmp_path, head=None)))


@pytest.mark.parametrize("family", tiny.CLASSES)
def test_a_new_head_is_drawn_at_the_configs_scale_and_trains_with_dropout(tmp_path, family):
    source = open_source(tiny.write_checkpoint(tmp_path, family, head=None))
    model = load_model(source, Head("SequenceClassification", tuple("abcdefghijklmnop")))
    head = {name: array for name, array in weights_of(model.network).items() if "classifier" in name}
    for name, array in head.items():
        assert array.std() == pytest.approx(0.02 if name.endswith("weight") else 0, rel=0.15)
    paddle.seed(0)
    set_training(model.network, True)
    set_training(getattr(model.network, source.family.backbone_name), False)
    first, second = (model.forward(tiny.encode(source, TEXTS))[0].numpy() for _ in range(2))
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("family", tiny.CLASSES)
def test_a_custom_head_may_give_the_backbone_only_token_ids(tmp_path, family):
    source = open_source(tiny.write_checkpoint(tmp_path, family, head=None))
    model = load_model(source, Head("Own", build=lambda backbone: paddle.nn.LayerList([backbone])))
    backbone, inputs = model.network[0], tiny.encode(source, ["good", "a dull film"])
    inputs = {name: paddle.to_tensor(array) for name, array in inputs.items()}
    found, wanted = backbone(input_ids=inputs["input_ids"]), backbone(**inputs)
    assert isinstance(found, tuple) == (family not in ("distilbert", "electra"))
    assert found[0].shape[-1] == backbone.config.hidden_size
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_family_is_registered_from_outside(tmp_path, request):
    """A BERT with other weight names, config keys and head, in which the pooler has become part of the head."""
    bert = tiny.write_checkpoint(tmp_path / "bert")
    other = shutil.copytree(bert, tmp_path / "other")
    names = {"bert.pooler.dense.": "head.hidden.", "classifier.": "head.out.", "bert.": "acme."}
    names |= {"encoder.layer.": "blocks.", "attention.self.": "mixer.", "word_embeddings": "tokens"}
    weights = load_file(bert / "model.safetensors")
    for old, new in names.items():
        weights = {name.replace(old, new): array for name, array in weights.items()}
    save_file(weights, other / "model.safetensors")
    config = json.loads((bert / "config.json").read_text())
    config |= {"model_type": "acme", "architectures": ["AcmeForSequenceClassification"]}
    config |= {"width": config.pop("hidden_size"), "depth": config.pop("num_hidden_layers")}
    (other / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match='"acme" is not supported'):
        open_source(other)

    family = Family(
        "acme",
        "Acme",
        weight_names={"blocks.": "encoder.layer.", "mixer.": "attention.self.", "tokens": "word_embeddings"}
        | BERT_NAMES,
        config_names={"width": "hidden_size", "depth": "num_hidden_layers"},
        pooler=False,
        sequence_head=("first", "head.hidden", "tanh", "dropout", "head.out"),
    )
    register_family(family)
    request.addfinalizer(lambda: FAMILIES.pop("acme"))
    wanted, model = load_model(open_source(bert)), load_model(open_source(other))
    inputs = tiny.encode(model.source, TEXTS)
    np.testing.assert_array_equal(model(inputs), wanted(inputs))
    save_checkpoint(model, tmp_path)
    np.testing.assert_array_equal(load_model(open_source(tmp_path))(inputs), wanted(inputs))
