"""What is learnt from a model's name or folder, and how a wrong one is refused."""

import json
import subprocess
import sys

import pytest
import tiny

from compression_core.errors import InputError
from compression_core.models.source import open_source
from slimline.console import collected_warnings


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


@pytest.fixture
def folder(tmp_path):
    return tiny.write_checkpoint(tmp_path / "model")


def test_a_folder_is_described(tmp_path):
    labels = [f"label {index}" for index in range(12)]
    folder = tiny.write_checkpoint(tmp_path, "distilbert", labels=labels, layers=3, neurons=48)
    source = open_source(str(folder))
    assert (source.family.name, source.head_kind) == ("distilbert", "SequenceClassification")
    assert source.labels == tuple(labels)
    assert source.config["hidden_size"] == 32
    assert (source.encoder_config.heads, source.encoder_config.neurons, source.encoder_config.head_size) == (
        (4,) * 3,
        (48,) * 3,
        8,
    )


@pytest.mark.parametrize("family", tiny.CLASSES)
def test_token_types_are_an_input_only_where_they_are_used(tmp_path, family):
    source = open_source(str(tiny.write_checkpoint(tmp_path, family)))
    assert ("token_type_ids" in source.input_names) == (family in ("bert", "ernie", "electra"))
    assert source.pad_token_id == (1 if "roberta" in family else 0)


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ({"head": None}, (None, (), None)),
        ({"head": "QuestionAnswering"}, ("QuestionAnswering", (), None)),
        ({"labels": ["score"]}, ("SequenceClassification", ("score",), "regression")),
        ({"labels": []}, ("SequenceClassification", ("LABEL_0", "LABEL_1"), None)),
        (
            {"labels": "ab", "problem_type": "multi_label_classification"},
            ("SequenceClassification", ("a", "b"), "multi_label_classification"),
        ),
    ],
)
def test_the_trained_head(tmp_path, written, wanted):
    source = open_source(str(tiny.write_checkpoint(tmp_path, **written)))
    assert (source.head_kind, source.labels, source.problem_type) == wanted


def test_opening_loads_no_framework_and_writes_nothing(folder):
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    script = (
        "import sys; from compression_core.models.source import open_source;"
        "open_source(sys.argv[1]).fingerprint(); print({'paddle', 'paddlenlp', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True).strip() == "set()"
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_the_fingerprint_follows_config_tokenizer_and_weights(folder):
    def fingerprint():
        return open_source(str(folder)).fingerprint()

    seen = [fingerprint()]
    assert fingerprint() == seen[0]
    tiny.write_checkpoint(folder, seed=1)
    seen.append(fingerprint())
    edit_config(folder, layer_norm_eps=1e-5)
    seen.append(fingerprint())
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert len({*seen, fingerprint()}) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, '"gpt2" is not supported.*bert, distilbert, roberta, xlm-roberta, camembert'),
        ({"position_embedding_type": "relative_key"}, 'position_embedding_type = "relative_key"'),
        ({"hidden_act": "swish"}, 'hidden_act = "swish"'),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"is_decoder": True}, "is_decoder"),
        ({"is_causal": True}, "is_causal"),
        ({"layer_norm_eps": 0.1}, "layer_norm_eps = 0.1"),
        ({"quantization_config": {"load_in_8bit": True}}, "quantization_config"),
        ({"quantization_config": {"weight_quantize_algo": "nf4"}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "modeling.Own"}}, "auto_map"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer_class is BertJapaneseTokenizer"),
        ({"num_attention_heads": 5}, "num_attention_heads = 5"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": 20}, r"the tokenizer has \d+ tokens, but the embedding matrix only 20"),
        ({"format_version": 1}, "for serving only"),
    ],
)
def test_an_unsupported_config_is_refused(folder, changes, message):
    with pytest.raises(InputError, match=message):
        open_source(edit_config(folder, **changes))


@pytest.mark.parametrize(
    ("file", "message"),
    [("config.json", "no config.json"), ("vocab.txt", "no tokenizer"), ("model.safetensors", "no weights")],
)
def test_a_missing_file_is_named(folder, file, message):
    (folder / file).unlink()
    with pytest.raises(InputError, match=message):
        open_source(str(folder))


def test_a_broken_config_is_named(folder):
    (folder / "config.json").write_text('{"model_type": ')
    with pytest.raises(InputError, match=r"config\.json cannot be read"):
        open_source(str(folder))


def test_a_file_in_place_of_its_folder(folder):
    with pytest.raises(InputError, match="is a file; pass the model's folder"):
        open_source(str(folder / "model.safetensors"))


def test_a_subfolder_is_read_and_a_revision_is_not_for_a_folder(folder):
    tiny.write_checkpoint(folder / "checkpoint-5", layers=1)
    assert len(open_source(folder, subfolder="checkpoint-5/").encoder_config.heads) == 1
    for options, message in [
        ({"subfolder": "checkpoint-6"}, "has no folder checkpoint-6"),
        ({"subfolder": "../model"}, "name a folder inside"),
        ({"revision": "v1"}, "--model_revision is for a model on the hub"),
    ]:
        with pytest.raises(InputError, match=message):
            open_source(folder, **options)


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize(
    ("outputs", "config", "labels", "warns"),
    [
        (3, {"num_labels": 3, "id2label": {0: "LABEL_0", 1: "LABEL_1"}}, ("LABEL_0", "LABEL_1", "LABEL_2"), False),
        (3, {"id2label": None}, ("LABEL_0", "LABEL_1", "LABEL_2"), False),
        (3, {"id2label": {0: "no", 1: "yes"}}, ("no", "yes", "LABEL_2"), True),
        (2, {"id2label": {0: "no", 1: "yes", 2: "maybe"}}, ("no", "yes"), True),
        (1, {"id2label": {0: "LABEL_0", 1: "LABEL_1"}}, ("LABEL_0",), False),
        (1, {"id2label": {0: "clean", 1: "toxic"}}, ("toxic",), True),
    ],
)
def test_the_heads_shape_decides_how_many_labels_there_are(tmp_path, family, outputs, config, labels, warns):
    folder = tiny.write_checkpoint(tmp_path, family, labels="abc"[:outputs])
    with collected_warnings() as warnings:
        assert open_source(edit_config(folder, **config)).labels == labels
    assert bool(warnings) == warns


@pytest.mark.parametrize("file", ["pytorch_model.bin", "model_state.pdparams"])
def test_pickled_weights_show_the_heads_shape_too(tmp_path, file):
    folder = tiny.pickle_weights(tiny.write_checkpoint(tmp_path, labels="abc"), file)
    assert len(open_source(edit_config(folder, id2label=None)).labels) == 3


def test_keys_that_transformers_does_not_read_have_no_effect(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "distilbert", "distilbert")
    wanted = open_source(edit_config(folder, activation="relu"))
    found = open_source(edit_config(folder, hidden_act="gelu", layer_norm_eps=1e-4, type_vocab_size=2))
    assert (found.encoder_config, found.input_names) == (wanted.encoder_config, ("input_ids", "attention_mask"))
    assert found.encoder_config.activation == "relu"
    folder = tiny.write_checkpoint(tmp_path / "ernie", "ernie")
    assert open_source(edit_config(folder, task_id=1, transformers_version="4.57.6")).config["task_id"] == 0
    assert open_source(edit_config(folder, paddlenlp_version="2.8")).config["task_id"] == 1
