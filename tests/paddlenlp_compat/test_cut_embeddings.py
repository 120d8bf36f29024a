"""`slimline.cut_embeddings`, with PaddleNLP's objects."""

import json

import paddle
import pytest
from jobs import assert_equal
from paddlenlp import transformers
from tiny import encode, head_of
from tokenizer_kinds import byte_level

import slimline
from compression_core.models.loading import load_model
from compression_core.models.source import open_source

TOKENS = ["[PAD]", "good", "[CLS]", "[SEP]", "[MASK]", "film", "bad", "[UNK]", "北", "plot"]


def network(family, **settings):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{family}Config")(**sizes, max_position_embeddings=32, **settings)
    model = getattr(transformers, f"{family}ForSequenceClassification")(config)
    model.eval()
    return model


def objects(folder, family="Bert"):
    (folder / "vocab.txt").write_text("\n".join(TOKENS) + "\n", encoding="utf-8")
    model = network(family, vocab_size=len(TOKENS), pad_token_id=0)
    return model, getattr(transformers, f"{family}Tokenizer")(str(folder / "vocab.txt")), model.config


def logits(model, tokenizer, text="good 北 film"):
    return model(paddle.to_tensor([tokenizer(text)["input_ids"]])).numpy()


def test_special_ids_are_remapped_and_the_size_is_the_true_one(tmp_path, capsys):
    model, tokenizer, config = objects(tmp_path)
    slimline.cut_embeddings(model, tokenizer, config, (5, 0, 7), 16, 8000, tmp_path / "cut")
    saved = json.loads((tmp_path / "cut/config.json").read_text())
    assert (saved["pad_token_id"], saved["vocab_size"], saved["max_position_embeddings"]) == (1, 3, 16)
    assert (tmp_path / "cut/vocab.txt").read_text() == "film\n[PAD]\n[UNK]\n"
    settings = json.loads((tmp_path / "cut/tokenizer_config.json").read_text())
    assert settings["model_max_length"] == 16
    assert "vocab_file" not in settings
    assert "lacks [CLS]" in capsys.readouterr().err
    assert (config.vocab_size, config.pad_token_id, len(model.bert.embeddings.word_embeddings.weight)) == (10, 0, 10)


@pytest.mark.parametrize("family", ["Bert", "Ernie"])
def test_the_folder_reloads_in_paddlenlp_and_in_our_scripts(tmp_path, family):
    model, tokenizer, config = objects(tmp_path, family)
    slimline.cut_embeddings(model, tokenizer, config, [8, 3, 7, 0, 2, 5, 1], 8, 7, tmp_path / "cut")
    small, its_tokenizer = (type(one).from_pretrained(str(tmp_path / "cut")) for one in (model, tokenizer))
    small.eval()
    assert len(its_tokenizer.get_vocab()) == 7
    assert_equal(logits(small, its_tokenizer), logits(model, tokenizer))
    source = open_source(tmp_path / "cut")
    (ours,) = load_model(source, head_of(source))(encode(source, ["good 北 film"]))
    assert_equal(ours, logits(model, tokenizer))


def test_robertas_positions_follow_its_padding_id_and_its_bytes_must_stay(tmp_path):
    pairs = byte_level()
    pairs.model.save(str(tmp_path))
    files = str(tmp_path / "vocab.json"), str(tmp_path / "merges.txt")
    tokenizer = transformers.RobertaBPETokenizer(*files)
    model = network("Roberta", vocab_size=len(tokenizer), pad_token_id=1, cls_token_id=0)
    index = [0, 2, 3, 1, *range(4, len(tokenizer))]
    slimline.cut_embeddings(model, tokenizer, model.config, index, 12, 300, tmp_path / "cut")
    source = open_source(tmp_path / "cut")
    assert (source.pad_token_id, source.max_length) == (3, 12)
    (ours,) = load_model(source, head_of(source))(encode(source, ["a good film"]))
    assert_equal(ours, logits(model, tokenizer, "a good film"))
    with pytest.raises(slimline.InputError, match="byte tokens"):
        slimline.cut_embeddings(model, tokenizer, model.config, index[:9] + index[10:], 12, 300, tmp_path / "other")


@pytest.mark.parametrize(
    ("index", "length", "message"),
    [
        ((5, 0), 8, r"lacks \[UNK\]"),
        ((5, 7), 8, r"lacks \[PAD\]"),
        ((5, 0, 7, 5), 8, "repeats 5"),
        ((0, 7, -1), 8, "from 0 to 9"),
        ((0, 7, "film"), 8, "whole numbers"),
        (range(8), 8, "more than max_vocab_size"),
        ((0, 7, 2, 3), 33, "1 to 32"),
    ],
)
def test_a_bad_index_or_length_is_rejected(tmp_path, index, length, message):
    with pytest.raises(slimline.InputError, match=message):
        slimline.cut_embeddings(*objects(tmp_path), index, length, 5, tmp_path / "cut")
    assert not (tmp_path / "cut").exists()
