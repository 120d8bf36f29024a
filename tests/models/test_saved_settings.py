"""What was saved beside a tokenizer. The expected values are those of `transformers` 4.57 and 5."""

import json

import numpy as np
import pytest
import tiny
from tokenizer_kinds import byte_level, sentence_piece

from compression_core.errors import InputError
from compression_core.models.checkpoint import save_checkpoint
from compression_core.models.loading import load_model
from compression_core.models.source import open_source
from slimline.vocabulary.cut import plan_cut

BASE = {"tokenizer_class": "PreTrainedTokenizerFast"}


@pytest.fixture
def folder(tmp_path):
    return tiny.write_checkpoint(tmp_path / "model")


def opened(folder, settings, file="tokenizer_config.json"):
    (folder / file).write_text(json.dumps(settings))
    return open_source(folder)


def save_whole(folder, change=lambda tokenizer: None):
    tokenizer = open_source(folder).tokenizer
    change(tokenizer)
    tokenizer.save(str(folder / "tokenizer.json"))


def tokens(source, text):
    return source.tokenizer.encode(text).tokens[1:-1]


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({}, 512),
        ({"model_max_length": 200, "max_len": 100}, 200),
        ({"max_len": 100}, 100),
        ({"model_max_length": 10**30}, 512),
        ({"model_max_length": 1e30}, 512),
        ({"model_max_length": 514}, 512),
        ({"max_length": 128}, 512),
    ],
)
def test_the_default_length_is_the_saved_one_within_the_position_table(tmp_path, settings, length):
    source = opened(tiny.write_checkpoint(tmp_path, "roberta"), settings)
    assert (source.default_length, source.max_length) == (length, 512)


def test_a_sentence_transformers_length_and_letter_case(folder):
    opened(folder, {"model_max_length": 512, "do_lower_case": False})
    source = opened(folder, {"max_seq_length": 256, "do_lower_case": True}, "sentence_bert_config.json")
    assert (source.default_length, tokens(source, "Good")) == (256, ["good"])


def test_the_truncation_in_tokenizer_json_gives_only_the_side(folder):
    save_whole(folder, lambda tokenizer: tokenizer.enable_truncation(16, direction="left"))
    source = open_source(folder)
    assert (source.default_length, source.truncation_side) == (512, "left")
    assert opened(folder, {"truncation_side": "right"}).truncation_side == "right"


@pytest.mark.parametrize(
    ("settings", "fed"),
    [
        ({"model_input_names": ["input_ids", "attention_mask"]}, False),
        ({"tokenizer_class": "DistilBertTokenizerFast"}, False),
        ({"tokenizer_class": "TokenizersBackend"}, False),
        ({"tokenizer_class": "TokenizersBackend", "model_input_names": ["input_ids", "token_type_ids"]}, True),
        ({"tokenizer_class": "BertTokenizer", "backend": "tokenizers"}, True),
        (BASE | {"backend": "tokenizers"}, False),
        (BASE, True),
    ],
)
def test_token_types_are_fed_only_if_the_tokenizer_gives_them(folder, settings, fed):
    save_whole(folder)
    assert opened(folder, settings).input_names == ("input_ids", "attention_mask", *["token_type_ids"] * fed)


def test_paddlenlps_chinese_roberta_keeps_its_token_types(folder):
    assert "token_type_ids" in opened(folder, {"init_class": "RobertaTokenizer"}).input_names


def test_berts_class_sets_the_normalizer_and_the_base_class_does_not(folder):
    opened(folder, {"do_lower_case": False})
    save_whole(folder)
    assert tokens(opened(folder, {}), "Good") == ["good"]
    assert tokens(opened(folder, {"strip_accents": False}), "góod 東京") == ["[UNK]"] * 3
    assert tokens(opened(folder, {"tokenize_chinese_chars": False}), "góod 東京") == ["good", "[UNK]"]
    assert tokens(opened(folder, BASE | {"do_lower_case": True}), "Good") == ["[UNK]"]


def test_spaces_before_words(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "roberta", words=[f"w{n}" for n in range(200)])
    byte_level().save(str(folder / "tokenizer.json"))
    assert tokens(opened(folder, {"add_prefix_space": True}), "a b") == ["Ġa", "Ġb"]
    save_whole(folder)
    assert tokens(opened(folder, {}), "a b") == ["a", "Ġb"]
    assert opened(folder, {}).tokenizer.encode("a b").offsets[2] == (2, 3)
    assert opened(folder, {"trim_offsets": False}).tokenizer.encode("a b").offsets[2] == (1, 3)
    sentence_piece().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "XLMRobertaTokenizer", "add_prefix_space": False}
    assert tokens(opened(folder, settings), "cat") == ["▁cat"]
    assert tokens(opened(folder, settings | {"backend": "tokenizers"}), "cat") == ["c", "a", "t"]


@pytest.mark.parametrize(
    "settings",
    [
        {"extra_special_tokens": ["[E1]"]},
        {"extra_special_tokens": {"entity_token": "[E1]"}},
        {"additional_special_tokens": ["[E1]"], "never_split": ["[E1]"]},
        {"bos_token": {"content": "[E1]"}},
    ],
)
def test_special_tokens_stay_whole(tmp_path, settings):
    folder = tiny.write_checkpoint(tmp_path, words=["[E1]"])
    assert tokens(opened(folder, settings), "a[E1]") == ["a", "[E1]"]


def test_the_special_tokens_map_counts_only_without_added_tokens_decoder(folder):
    opened(folder, {"cls_token": "the"}, "special_tokens_map.json")
    assert opened(folder, {"cls_token": "[CLS]"}).tokenizer.encode("").tokens[0] == "the"
    assert opened(folder, {"added_tokens_decoder": {}}).tokenizer.encode("").tokens[0] == "[CLS]"


@pytest.mark.parametrize(
    "setting",
    [
        {"tokenizer_class": "BertJapaneseTokenizer"},
        {"tokenizer_class": "CamembertTokenizer"},
        {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}},
        {"split_special_tokens": True},
        {"fast_tokenizer_files": ["tokenizer.4.0.json"]},
        {"do_basic_tokenize": False},
        {"never_split": ["e.g."]},
        {"sp_model_kwargs": {"enable_sampling": True}},
        {"model_max_length": "long"},
        {"truncation_side": "middle"},
    ],
)
def test_a_setting_that_cannot_be_served_is_refused_by_name(folder, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        opened(folder, setting)


def test_a_fast_tokenizer_ignores_what_only_a_slow_one_follows(folder):
    save_whole(folder)
    assert tokens(opened(folder, {"do_basic_tokenize": False, "never_split": ["a."]}), "a.") == ["a", "."]


def test_a_tokenizer_with_no_post_processor_is_not_given_one(folder):
    save_whole(folder, lambda tokenizer: setattr(tokenizer, "post_processor", None))
    with pytest.raises(InputError, match="no post_processor"):
        opened(folder, BASE)


@pytest.mark.parametrize("steps", [["checkpoint"], ["cut"], ["checkpoint", "cut", "checkpoint"]])
def test_checkpoints_and_cuts_keep_the_settings(folder, tmp_path, steps):
    settings = {"model_max_length": 40, "truncation_side": "left", "do_lower_case": False}
    source = original = opened(folder, settings | {"model_input_names": ["input_ids", "attention_mask"]})
    pair = ("Good film", "a plot")
    for index, step in enumerate(steps):
        (saved := tmp_path / str(index)).mkdir()
        if step == "cut":
            plan_cut(source, [source.tokenizer.encode(*pair).ids], 60, 100, "text").save(saved)
        else:
            save_checkpoint(load_model(source), saved)
        source = open_source(saved)
    assert (source.default_length, source.truncation_side, source.input_names) == (40, "left", original.input_names)
    found, wanted = (load_model(s)(tiny.encode(s, [pair])) for s in (source, original))
    np.testing.assert_allclose(found, wanted, atol=1e-6)
