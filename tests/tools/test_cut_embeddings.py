"""`tools/cut_embeddings.py`: the folder that it writes, the files that it reads and what it refuses."""

import json

import numpy as np
import pytest
from jobs import assert_equal
from runs import flags, tool
from tiny import CLASSES, WORDS, encode, head_of, write_checkpoint
from tokenizer_kinds import byte_level, sentence_piece

from compression_core.models.loading import load_model
from compression_core.models.source import open_source
from compression_core.models.weights import read_arrays
from slimline import cli

TEXTS = ["the cat sat", "anna saw the film in london"]


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(TEXTS))
    return {
        "model_name_or_path": tmp_path / "model",
        "train_file": tmp_path / "text.txt",
        "output_dir": tmp_path / "cut",
    }


def cut(paths, *words, **options):
    return tool("cut_embeddings", *words, *flags(**{"max_vocab_size": 45} | paths | options))


def assert_same_logits(paths):
    sources = [open_source(paths[name]) for name in ("model_name_or_path", "output_dir")]
    assert sources[1].config["vocab_size"] == sources[1].tokenizer.get_vocab_size() < sources[0].config["vocab_size"]
    assert sources[0].labels == sources[1].labels
    before, after = (load_model(source, head_of(source))(encode(source, TEXTS)) for source in sources)
    assert_equal(after, before)
    return sources[1]


@pytest.mark.parametrize("family", CLASSES)
def test_text_of_kept_tokens_has_equal_logits(paths, family):
    write_checkpoint(paths["model_name_or_path"], family, layers=1)
    assert cut(paths, max_seq_length=16) == 0
    assert assert_same_logits(paths).max_length == 16


@pytest.mark.parametrize(("kind", "size"), [(byte_level, 270), (sentence_piece, 30)])
def test_bpe_and_sentencepiece_models_have_equal_logits(paths, kind, size):
    model = write_checkpoint(paths["model_name_or_path"], "roberta", layers=1, words=[f"w{n}" for n in range(200)])
    kind().save(str(model / "tokenizer.json"))
    assert cut(paths, max_vocab_size=size) == 0
    assert assert_same_logits(paths).max_length == 512


@pytest.mark.parametrize("head", ["TokenClassification", "QuestionAnswering"])
def test_a_head_says_which_formats_to_read(paths, head):
    write_checkpoint(paths["model_name_or_path"], head=head, layers=1)
    conll = "\n\n".join("\n".join(f"{word} B-music" for word in text.split()) for text in TEXTS)
    questions = [{"question": TEXTS[0], "context": TEXTS[1], "title": "music"}]
    paths["train_file"].write_text(conll if head == "TokenClassification" else json.dumps(questions))
    assert cut(paths, max_vocab_size=41) == 0
    assert assert_same_logits(paths).tokenizer.token_to_id("music") is None


def test_a_bare_model_stays_bare_and_the_unknown_rate_is_shown(paths, tmp_path, capsys):
    write_checkpoint(paths["model_name_or_path"], "xlm-roberta", head=None, layers=1)
    (tmp_path / "dev.txt").write_text("the film\nthe quiz\n")
    assert cli.main(["cut-embeddings", *flags(**paths, max_vocab_size=41, dev_file=tmp_path / "dev.txt")]) == 0
    shown = capsys.readouterr().out
    assert "0.000% before, 25.000% after" in shown
    assert "has no task head" in shown
    assert open_source(paths["output_dir"]).head_kind is None
    weights = read_arrays(paths["output_dir"] / "model_state.pdparams")
    assert {name.split(".")[0] for name in weights} == {"embeddings", "encoder"}


def test_the_vocabulary_file_is_utf8_in_the_order_of_the_rows(paths):
    model = write_checkpoint(paths["model_name_or_path"], head=None, layers=1, words=[*WORDS, "北"])
    paths["train_file"].write_text("the 北 film\n", encoding="utf-8")
    assert cut(paths) == 0
    old, new = ((folder / "vocab.txt").read_text("utf-8").splitlines() for folder in (model, paths["output_dir"]))
    files = model / "model.safetensors", paths["output_dir"] / "model_state.pdparams"
    before, after = (read_arrays(file)["embeddings.word_embeddings.weight"] for file in files)
    assert "北" in new
    np.testing.assert_array_equal(after, before[[old.index(token) for token in new]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_vocab_size": 10}, "give at least"),
        ({"max_seq_length": 600}, "at most 512"),
        ({"dev_file": "absent.txt"}, "check --dev_file"),
        ({"text_columns": "review"}, "no column 'review'"),
    ],
)
def test_bad_input_writes_nothing(paths, capsys, options, message):
    write_checkpoint(paths["model_name_or_path"], layers=1)
    assert cut(paths, **options) == 2
    assert message in capsys.readouterr().err
    assert not paths["output_dir"].exists()


def test_a_model_is_replaced_only_on_request_and_never_the_source(paths):
    model = write_checkpoint(paths["model_name_or_path"], layers=1)
    assert [cut(paths), cut(paths, max_vocab_size=50)] == [0, 2]
    assert cut(paths, "--overwrite_output_dir", max_vocab_size=50) == 0
    assert open_source(paths["output_dir"]).config["vocab_size"] == 50
    assert cut(paths, "--overwrite_output_dir", output_dir=model) == 2
    (paths["output_dir"] / "manifest.json").unlink()  # the model there is now someone else's
    assert cut(paths, "--overwrite_output_dir") == 2
    assert open_source(paths["output_dir"]).config["vocab_size"] == 50


def test_a_subfolder_is_cut_and_a_revision_needs_the_hub(paths, capsys):
    write_checkpoint(paths["model_name_or_path"] / "small", layers=1)
    assert cut(paths, model_subfolder="small", model_revision="v1") == 2
    assert "--model_revision" in capsys.readouterr().err
    assert cut(paths, model_subfolder="small") == 0
    assert len(open_source(paths["output_dir"]).encoder_config.heads) == 1
