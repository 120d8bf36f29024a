"""`--do_lower_case` and `--config`."""

import json

import pytest
from jobs import sentences
from runs import compress, predict, status_of
from tiny import write_checkpoint
from tokenizer_kinds import KINDS, word_piece
from tokenizers import normalizers

from compression_core.models.tokenizer import lower_casing


@pytest.fixture
def inputs(tmp_path):
    model = write_checkpoint(tmp_path / "model", layers=1)
    (model / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    (tmp_path / "text.txt").write_text("\n".join(sentences(30)).upper())
    return {"model_name_or_path": model, "train_file": tmp_path / "text.txt", "strategy": "embeddings"}


def test_both_options_change_what_is_served(inputs, tmp_path, capsys):
    config = json.loads((tmp_path / "model/config.json").read_text())
    (tmp_path / "other.json").write_text(json.dumps(config | {"hidden_act": "relu", "id2label": {0: "no", 1: "no!"}}))
    predictions = {}
    for name, options in {"own": {}, "changed": {"do_lower_case": True, "config": tmp_path / "other.json"}}.items():
        compress("seq-cls", tmp_path / name, **inputs, **options)
        predictions[name] = predict(capsys, tmp_path / name, "--text", "a good film", "--text", "A GOOD FILM")
    assert predictions["own"][0] != predictions["own"][1]
    assert predictions["changed"][0] == predictions["changed"][1]
    assert predictions["changed"][0]["label"] in ("no", "no!")
    assert predictions["changed"][0]["score"] != pytest.approx(predictions["own"][0]["score"], abs=1e-4)


def test_a_config_that_is_absent_or_does_not_fit_is_refused(inputs, tmp_path, capsys):
    options = inputs | {"output_dir": tmp_path / "out", "config": tmp_path / "other.json"}
    assert status_of("seq-cls", **options) == 2
    assert "--config" in capsys.readouterr().err
    config = json.loads((tmp_path / "model/config.json").read_text())
    options["config"].write_text(json.dumps(config | {"num_hidden_layers": 2}))
    assert status_of("seq-cls", **options) == 2
    assert "saved together" in capsys.readouterr().err


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tokenizer_can_lower_case(kind):
    tokenizer = kind()
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False) if kind is word_piece else normalizers.NFC()
    expected, found = tokenizer.encode("the cát sat"), lower_casing(tokenizer).encode("The CÁT sat")
    assert (found.ids, found.offsets) == (expected.ids, expected.offsets)
    assert tokenizer.encode("The CÁT sat").ids != expected.ids
