"""Tokenizers from every kind of file."""

import json
import shutil

import pytest
import tiny

from compression_core.errors import InputError
from compression_core.models.tokenizer import read_tokenizer

# The ids of PAIR, from `transformers` 4.57.
PAIR = ("Who lives in Paris?", "Anna does.")
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PUBLISHED = {
    "distilbert/distilbert-base-cased-distilled-squad": [101, 2627, 2491, 1107, 2123, 136, 102, 3883, 1674, 119, 102],
    "FacebookAI/roberta-base": [0, 12375, 1074, 11, 2201, 116, 2, 2, 35242, 473, 4, 2],
    MULTILINGUAL: [0, 40469, 60742, 23, 7270, 32, 2, 2, 7714, 14602, 5, 2],
}  # fmt: skip
AWKWARD = ["Héllo,  WORLD… naïve ½ ﬁne 😀 x\u00a0y\ttab ", " 今天天气很好，Привет мир", PAIR]


@pytest.fixture
def folder(tmp_path):
    return tiny.write_checkpoint(tmp_path)


def test_a_pair_has_special_tokens_types_and_offsets(folder):
    encoding = read_tokenizer(folder)[0].encode("Good [MASK]", "Tom's")
    assert encoding.tokens == ["[CLS]", "good", "[MASK]", "[SEP]", "tom", "'", "s", "[SEP]"]
    assert encoding.type_ids == [0, 0, 0, 0, 1, 1, 1, 1]
    assert encoding.offsets[4:7] == [(0, 3), (3, 4), (4, 5)]


def test_a_vocabulary_with_crlf_and_odd_separators_keeps_its_ids(folder):
    (folder / "vocab.txt").write_bytes("[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\n\u2028\r\ngood\r\n".encode("utf-8-sig"))
    tokenizer = read_tokenizer(folder)[0]
    assert (tokenizer.encode("good").ids, tokenizer.token_to_id("[PAD]")) == ([2, 5, 3], 0)


@pytest.mark.parametrize("whole", [False, True])
def test_the_config_decides_letter_case(folder, whole):
    if whole:
        read_tokenizer(folder)[0].save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert read_tokenizer(folder)[0].encode("good Good").tokens[1:3] == ["good", "[UNK]"]


def test_saved_truncation_and_padding_are_turned_off(folder):
    tokenizer = read_tokenizer(folder)[0]
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert len(read_tokenizer(folder)[0].encode("good " * 10)) == 12


def test_added_tokens_keep_their_ids(folder):
    size = len(tiny.vocabulary())
    (folder / "added_tokens.json").write_text(json.dumps({"covid": size + 1, "[E1]": size}))
    (folder / "special_tokens_map.json").write_text('{"additional_special_tokens": ["[E1]"]}')
    assert read_tokenizer(folder)[0].encode("[E1] COVID").ids[1:3] == [size, size + 1]
    (folder / "added_tokens.json").write_text(json.dumps({"covid": size + 5}))
    with pytest.raises(InputError, match='added token "covid"'):
        read_tokenizer(folder)


@pytest.mark.parametrize("file", ["tokenizer.json", "sentencepiece.bpe.model", "merges.txt", "vocab.txt"])
def test_a_damaged_file_is_named(folder, file):
    (folder / "vocab.txt").unlink()
    (folder / file).write_text("{nonsense")
    with pytest.raises(InputError, match=f"{file} is not a readable tokenizer"):
        read_tokenizer(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers_with_and_without_tokenizer_json(tmp_path, name):
    source = tiny.published(name)
    assert source.tokenizer.encode(*PAIR).ids == PUBLISHED[name]
    for path in source.folder.iterdir():
        if path.suffix in (".json", ".txt", ".model") and path.name != "tokenizer.json":
            shutil.copy(path, tmp_path)
    if name == MULTILINGUAL:  # its own class is read only from tokenizer.json
        (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer"}')
    rebuilt = read_tokenizer(tmp_path, source.config)[0].encode_batch(AWKWARD)
    for found, wanted in zip(rebuilt, source.tokenizer.encode_batch(AWKWARD), strict=True):
        assert (found.ids, found.type_ids, found.offsets) == (wanted.ids, wanted.type_ids, wanted.offsets)


@pytest.mark.slow
def test_a_bert_with_another_familys_tokenizer():
    source = tiny.published(MULTILINGUAL)
    assert (source.family.name, source.config["pad_token_id"], source.pad_token_id) == ("bert", 0, 1)
    assert source.input_names == ("input_ids", "attention_mask")
