"""Pruning the hidden size."""

import numpy as np
import pytest
from jobs import OUTPUTS, assert_equal, sentences
from tiny import CLASSES, head_of, tiny_model

from compression_core.batches import text_batches
from compression_core.errors import InputError
from compression_core.models.checkpoint import save_checkpoint
from compression_core.models.families import WORD_EMBEDDINGS
from compression_core.models.loading import load_model
from compression_core.models.model import weights_of
from compression_core.models.source import open_source
from compression_core.pruning.pruner import prune
from compression_core.pruning.surgery import with_gates
from slimline.export.onnx_graph import save_onnx
from slimline.runtime.session import OnnxRunner


def explained(model, original):
    """Return the share of the variance of the original's logits, on new text, that the model's account for."""
    (batch,) = text_batches(original, sentences(200, seed=1), 200)
    ours, theirs = (each(batch.inputs)[0] for each in (model, original))
    if theirs.shape[:2] == batch.real.shape:
        ours, theirs = ours[batch.real], theirs[batch.real]
    return 1 - np.mean((ours - theirs) ** 2) / theirs.var(axis=0).mean()


@pytest.mark.parametrize(
    ("family", "head"), [*zip(CLASSES, [*OUTPUTS] * 2, strict=True), ("electra", next(iter(OUTPUTS)))]
)
def test_a_narrower_model_follows_the_original_and_reloads(tmp_path, family, head):
    original = tiny_model(tmp_path, family, head, labels=() if head == "QuestionAnswering" else ("a", "b", "c"))
    batches = text_batches(original, sentences(600), 100)
    wide, narrow = (prune(original, batches, 1, hidden_size=size) for size in (28, 12))
    assert explained(wide, original) > max(0.75, explained(narrow, original))
    assert explained(narrow, original) > 0.1
    (matrix,) = (array for name, array in weights_of(narrow.network).items() if name.endswith(WORD_EMBEDDINGS))
    assert matrix.shape[1] == narrow.config.hidden_size == 12

    save_checkpoint(narrow, tmp_path)
    source = open_source(str(tmp_path))
    assert_equal(load_model(source, head_of(source))(batches[0].inputs)[0], narrow(batches[0].inputs)[0])


def test_the_flops_are_counted_at_the_new_size_and_the_graph_agrees(tmp_path):
    original = tiny_model(tmp_path)
    batches = text_batches(original, sentences(200), 100)
    pruned = prune(original, batches, 0.25, hidden_size=16)
    assert pruned.config.heads[0] * 8 * 4 + 2 * pruned.config.neurons[0] in range(100, 140)  # half of 256
    save_onnx(pruned, tmp_path / "model.onnx")
    assert_equal(OnnxRunner(tmp_path / "model.onnx", 1)(batches[0].inputs)[0], pruned(batches[0].inputs)[0], 1e-4)


def test_what_cannot_be_narrowed_is_refused(tmp_path):
    model = tiny_model(tmp_path)
    with pytest.raises(InputError, match="from 3 to 31"):
        prune(model, [], 1, hidden_size=32)
    with pytest.raises(InputError, match="keeps all its tokens"):
        prune(with_gates(model, [1]), [], 1, hidden_size=16)
