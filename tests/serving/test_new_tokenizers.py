"""Serving on `tokenizers` 1.x, which gives no offsets."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import sentences
from peers import python
from runs import compress, predict
from tiny import write_checkpoint
from tokenizer_kinds import CHARACTERS, KINDS, WORDS, byte_level

from slimline.runtime.offsets import token_offsets

PARTS = [*WORDS, *CHARACTERS, " ", " ", "  ", "É", "ß", "😀", "New", "!", "\n", "한"]


def trimmed(text, start, end):
    return (
        (end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip()))
        if text[start:end].strip()
        else None
    )


@pytest.mark.parametrize("kind", KINDS)
@given(text=st.lists(st.sampled_from(PARTS), max_size=20).map("".join))
def test_the_offsets_that_are_worked_out_are_the_librarys(kind, text):
    tokenizer = kind()
    encoding, unknown = (
        tokenizer.encode(text, add_special_tokens=False),
        {*map(tokenizer.token_to_id, ("[UNK]", "<unk>"))},
    )
    tokens = [None if id_ in unknown else tokenizer.id_to_token(id_) for id_ in encoding.ids]
    prefix = getattr(tokenizer.model, "continuing_subword_prefix", None) or ""
    found = token_offsets(text, tokens, prefix, kind is byte_level)
    for token, ours, theirs in zip(tokens, found, encoding.offsets, strict=True):
        assert token == "▁" or trimmed(text, *ours) == trimmed(text, *theirs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_light_install_predicts_the_same_for_every_task(tmp_path, capsys, kind):
    texts = [*sentences(12), "Ada met Jean-Luc, in 北京 😀 É.", " ".join(sentences(12, 1))]
    (tmp_path / "text.txt").write_text("\n".join(texts))
    (tmp_path / "pairs.txt").write_text("\n".join(f"who met ada\t{text}" for text in texts))
    tasks = {"seq-cls": "SequenceClassification", "token-cls": "TokenClassification", "qa": "QuestionAnswering"}
    for task, head in tasks.items():
        model = write_checkpoint(
            tmp_path / head, "roberta", head, ("O", "B-X", "I-X"), words=[f"w{n}" for n in range(200)]
        )
        kind().save(str(model / "tokenizer.json"))
        (model / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
        file, options = (
            tmp_path / ("pairs.txt" if task == "qa" else "text.txt"),
            {"max_seq_length": 64, "do_export": True},
        )
        compress(
            task,
            tmp_path / f"{task}_run",
            model_name_or_path=model,
            dev_file=file,
            export_model_dir=tmp_path / task,
            **options,
        )
        printed = python("peers", "-m", "tools.predict", tmp_path / task, "--file", file)
        assert [*map(json.loads, printed.splitlines())] == predict(capsys, tmp_path / task, "--file", file)
