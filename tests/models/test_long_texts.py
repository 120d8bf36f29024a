"""The length at which a run with no options, and its best/, cut a text."""

import json

import numpy as np
import pytest
import tiny
from runs import compress, predict, status_of

pytestmark = pytest.mark.slow

TEXT = "good film " * 100 + "a dull plot " * 32 + "too bad"  # 300 tokens


@pytest.fixture
def data(tmp_path):
    (tmp_path / "text.txt").write_text(f"{TEXT}\na good film\n")
    return {"dev_file": tmp_path / "text.txt", "threads": 1}


@pytest.mark.parametrize(
    ("saved", "logits"),  # from `transformers` 4.57
    [
        ({}, [0.666863, -0.523292]),
        ({"model_max_length": 64}, [0.723282, -0.439966]),
        ({"model_max_length": 64, "truncation_side": "left"}, [0.580767, -1.478591]),
    ],
)
def test_a_long_text_gets_the_answer_that_transformers_gives(tmp_path, capsys, data, saved, logits):
    model, served = tiny.write_checkpoint(tmp_path / "model"), tmp_path / "served"
    (model / "tokenizer_config.json").write_text(json.dumps(saved))
    compress("seq-cls", tmp_path / "out", model_name_or_path=model, do_export=True, export_model_dir=served, **data)
    book = "anna " * 2000 + TEXT if "truncation_side" in saved else TEXT
    wanted = np.exp(logits).max() / np.exp(logits).sum()
    assert predict(capsys, served, "--text", book)[0]["score"] == pytest.approx(wanted, abs=1e-5)


def test_named_stages_take_the_shortest_length_and_no_subfolder(tmp_path, capsys, data):
    small, big = (tiny.write_checkpoint(tmp_path / name, layers=1) for name in ("small", "big"))
    (small / "tokenizer_config.json").write_text('{"model_max_length": 64}')
    options = data | {"cascade_model_name_or_path": f"{small};{big}", "confidence_threshold": 0.6}
    compress("cascade", tmp_path / "out", **options)
    assert json.loads((tmp_path / "out/best/config.json").read_text())["max_seq_length"] == 64
    assert status_of("cascade", output_dir=tmp_path / "other", model_subfolder="a", **options) == 2
    assert "--model_subfolder is for one model" in capsys.readouterr().err
