"""LoRA adapters, merged onto their base models."""

import json

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

from compression_core.errors import InputError
from compression_core.models.loading import load_model
from compression_core.models.source import open_source
from slimline.vocabulary.cut import plan_cut

# The logits of "a great film", from `peft` 0.22.
FROM_PEFT = [
    ({}, [-1.55181, -0.16266, -2.54333]),
    ({"use_rslora": True, "fan_in_fan_out": True}, [-1.8147, 0.16135, -2.39165]),
    (
        {"alpha_pattern": {"self.value": 2}, "r": 9, "rank_pattern": {"query": 4, "value": 4}},
        [-1.07027, -1.03495, -2.01377],
    ),
    ({"lora_bias": True}, [0.07324, -1.57871, -1.64614]),
    ({"use_dora": True}, [-0.73676, -1.93299, -1.0526]),
    ({"modules": ["word_embeddings"]}, [-1.11432, -0.88547, -1.57797]),
    ({"modules": ["word_embeddings"], "use_dora": True}, [-0.37415, -0.19834, -0.99549]),
]


@pytest.fixture
def base(tmp_path):
    return tiny.write_checkpoint(tmp_path / "base", head=None)


def logits(folder):
    source = open_source(folder)
    return load_model(source)(tiny.encode(source, ["a great film"]))[0][0]


def add_weights(adapter, weights):
    path = adapter / "adapter_model.safetensors"
    save_file(load_file(path) | {f"base_model.model.{name}": array for name, array in weights.items()}, path)


@pytest.mark.parametrize(("settings", "wanted"), FROM_PEFT)
def test_the_merged_model_gives_pefts_logits(base, tmp_path, settings, wanted):
    np.testing.assert_allclose(logits(tiny.write_adapter(tmp_path / "adapter", base, **settings)), wanted, atol=5e-5)


def test_a_cut_holds_the_merged_model(base, tmp_path):
    source = open_source(tiny.write_adapter(tmp_path / "adapter", base))
    (tmp_path / "cut").mkdir()
    plan_cut(source, [source.tokenizer.encode("a great film").ids], 40, 16, "text").save(tmp_path / "cut")
    np.testing.assert_allclose(logits(tmp_path / "cut"), FROM_PEFT[0][1], atol=5e-5)


def test_the_head_is_the_adapters(tmp_path):
    base = tiny.write_checkpoint(tmp_path / "base", labels="abc", problem_type="multi_label_classification")
    assert open_source(tiny.write_adapter(tmp_path / "same", base)).labels == tuple("abc")
    adapter = tiny.write_adapter(tmp_path / "tagger", base, task_type="TOKEN_CLS")
    source = open_source(adapter)
    assert (source.head_kind, source.problem_type) == ("TokenClassification", None)
    assert source.labels == ("LABEL_0", "LABEL_1", "LABEL_2")
    config = json.loads((base / "config.json").read_text()) | {"id2label": dict(enumerate(["O", "B-X", "I-X"]))}
    (adapter / "config.json").write_text(json.dumps(config))
    assert open_source(adapter).labels == ("O", "B-X", "I-X")


def test_an_adapter_brings_its_own_tokens(base, tmp_path):
    adapter, tokens = tiny.write_adapter(tmp_path / "adapter", base), tiny.vocabulary()
    (adapter / "vocab.txt").write_text("\n".join([*("was_great" if t == "great" else t for t in tokens), "great"]))
    table = load_file(base / "model.safetensors")["embeddings.word_embeddings.weight"]
    add_weights(adapter, {"bert.embeddings.word_embeddings.weight": np.vstack([table, table[tokens.index("great")]])})
    assert open_source(adapter).tokenizer.token_to_id("great") == len(tokens)
    np.testing.assert_allclose(logits(adapter), FROM_PEFT[0][1], atol=5e-5)


def test_the_fingerprint_follows_the_base_model_and_the_adapter(base, tmp_path):
    adapter = tiny.write_adapter(tmp_path / "adapter", base)
    seen = {open_source(adapter).fingerprint()}
    for change in (
        lambda: tiny.write_checkpoint(base, head=None, seed=1),
        lambda: tiny.write_adapter(adapter, base, lora_alpha=4),
        lambda: add_weights(adapter, {"classifier.bias": np.zeros(3, "f4")}),
    ):
        change()
        seen.add(open_source(adapter).fingerprint())
    assert len(seen) == 4


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"task_type": "CAUSAL_LM"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2]]},
        {"trainable_token_indices": [5]},
        {"base_model_name_or_path": None},
        {"base_model_name_or_path": "./gone"},
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(base, tmp_path, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        open_source(tiny.write_adapter(tmp_path / "adapter", base, **setting))


def test_an_adapter_for_another_model_is_refused(tmp_path):
    adapter = tiny.write_adapter(tmp_path / "adapter", tiny.write_checkpoint(tmp_path / "base", hidden=16))
    with pytest.raises(InputError, match=r"layer\.0\.attention\.self\.query does not fit the base model"):
        logits(adapter)
