"""`slimline export-hf`, and checkpoints as other libraries save them."""

import json

import numpy as np
import pytest
from peers import hugging_face
from runs import tool
from tiny import CLASSES, encode, tiny_model, write_checkpoint

from compression_core.batches import text_batches
from compression_core.models.checkpoint import save_checkpoint
from compression_core.models.loading import load_model
from compression_core.models.source import open_source
from compression_core.pruning.pruner import prune
from compression_core.pruning.surgery import keep_units, with_cls_layers, with_gates

TEXTS = ["the film was not very good", "anna went to paris with tom xyz"]
HEADS = "SequenceClassification", "TokenClassification", "QuestionAnswering"


def saved(model, folder):
    folder.mkdir()
    save_checkpoint(model, folder)
    return folder


def assert_logits(found, model):
    for text, logits in zip(TEXTS, found, strict=True):
        np.testing.assert_allclose(logits, model(encode(model.source, [text]))[0], atol=1e-4)


def test_a_runs_selected_model_is_exported(pruned, tmp_path, capsys):
    assert tool("export_hf", pruned / "best", "--output_dir", tmp_path / "hf") == 0
    checkpoint, exported = (load_model(open_source(str(at))) for at in (pruned / "keep_flops_0.3", tmp_path / "hf"))
    assert_logits([exported(encode(exported.source, [text]))[0] for text in TEXTS], checkpoint)
    assert json.loads((tmp_path / "hf/config.json").read_text())["intermediate_size"] == max(checkpoint.config.neurons)
    assert tool("export_hf", pruned, "--output_dir", tmp_path / "hf") == 2
    assert "--overwrite_output_dir" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda model: with_gates(model, [1]), "token pruning"),
        (lambda model: with_cls_layers(model, 1), "only the first token"),
        (lambda model: prune(model, text_batches(model, TEXTS), 1, hidden_size=16), "on a hidden size of 16"),
    ],
)
def test_a_model_that_fits_no_architecture_is_refused_with_an_option_that_would(tmp_path, capsys, change, said):
    assert (
        tool("export_hf", saved(change(tiny_model(tmp_path)), tmp_path / "ours"), "--output_dir", tmp_path / "hf") == 2
    )
    error = capsys.readouterr().err
    assert said in error and "--strategy prune" in error
    assert not (tmp_path / "hf").exists()


def test_a_cascade_is_refused(cascade, tmp_path, capsys):
    assert tool("export_hf", cascade, "--output_dir", tmp_path / "hf") == 2
    assert "is a cascade" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("version", [4, 5])
def test_transformers_gives_the_logits_of_what_we_export_and_we_those_of_what_it_saves(tmp_path, version):
    calls, models = [], []
    for index, family in enumerate([*CLASSES, "bert", "distilbert", "roberta"]):
        head = HEADS[0 if index < len(CLASSES) else 1 + index % 2]
        model = keep_units(
            tiny_model(tmp_path, family, head, layers=3), [[0, 2], [], [0, 1, 2, 3]], [range(9), range(20), []]
        )
        words = ["--pruned_heads"] * (version == 4 and index % 2 == 0)
        assert (
            tool("export_hf", saved(model, tmp_path / f"ours{index}"), "--output_dir", tmp_path / f"hf{index}", *words)
            == 0
        )
        calls.append(["logits", tmp_path / f"hf{index}", head, TEXTS])
        models.append(model)
    two, one = write_checkpoint(tmp_path / "two"), write_checkpoint(tmp_path / "one", labels=("LABEL_0",))
    originals = {"transformers": two, "Trainer": two, "PEFT": two, "CrossEncoder": one}
    results = hugging_face(
        *calls, *(["saved", how, at, tmp_path / how, TEXTS] for how, at in originals.items()), version=version
    )
    sources = [
        open_source(str(tmp_path / how), subfolder="checkpoint-2" if how == "Trainer" else None) for how in originals
    ]
    for found, model in zip(results, [*models, *map(load_model, sources)], strict=True):
        assert_logits(found, model)
    assert sources[-1].config["sentence_transformers"]["activation_fn"].endswith("Tanh")
