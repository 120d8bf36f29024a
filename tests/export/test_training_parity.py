"""Ten Adam steps give the same losses eagerly and under `to_static`, with or without primitive decomposition."""

import math
from contextlib import contextmanager

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import core
from paddle.nn import functional
from paddlenlp.transformers import BertConfig, BertForPretraining

from compression_core.models.encoder import Encoder
from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.model import load_weights, seeded, set_training, weights_of
from slimline.framework import copying_kernels

SEED, STEPS, TOKENS, HIDDEN, ROWS, LENGTH = 2020, 10, 50, 32, 4, 12
COMPOSITES = {"layer_norm", "gelu", "softmax"}


class Pretraining(nn.Layer):
    """A small BERT that returns its masked-token loss and its next-sentence loss."""

    def __init__(self, pruned):
        super().__init__()
        config = BertConfig(
            vocab_size=TOKENS, hidden_size=HIDDEN, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64,
            max_position_embeddings=LENGTH, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0,
        )  # fmt: skip
        self.network = BertForPretraining(config)
        if pruned:  # uneven, with one layer that has no attention and one that has no FFN
            self.network.bert.encoder = Encoder(
                EncoderConfig(HIDDEN, 8, heads=(3, 0, 1), neurons=(40, 9, 0), dropout=0.0, attention_dropout=0.0)
            )
        # Norm scales of 1 would hide a gradient that leaves the scale out.
        random, weights = np.random.default_rng(SEED), {}
        for name, array in weights_of(self).items():
            centre = 1.0 if "norm" in name and name.endswith("weight") else 0.0
            weights[name] = random.normal(centre, 0.2, array.shape).astype(np.float32) if array.dtype == "f" else array
        load_weights(self, weights)
        set_training(self, True)

    def forward(self, ids, segments, masked_places, masked_tokens, follows):
        tokens, sentences = self.network(ids, segments, masked_positions=masked_places)
        # The caller adds them: `to_static` would add in place, and so overwrite the part that is also returned.
        return functional.cross_entropy(tokens, masked_tokens), functional.cross_entropy(sentences, follows)


def batches():
    """Yield the same padded batches on every call. A row counts up from a random token, so it can be learnt."""
    random, places = np.random.default_rng(SEED), np.arange(LENGTH)
    for _ in range(STEPS):
        lengths = random.integers(6, LENGTH + 1, (ROWS, 1))
        ids = np.where(places < lengths, random.integers(2, 6, (ROWS, 1)) + places, 0)
        masked_places = (np.arange(ROWS)[:, None] * LENGTH + random.integers(1, lengths, (ROWS, 2))).ravel()
        masked_tokens = ids.ravel()[masked_places]
        np.put(ids, masked_places, 1)
        segments = (places >= lengths // 2).astype(np.int64)
        yield map(paddle.to_tensor, (ids, segments, masked_places, masked_tokens, random.integers(0, 2, ROWS)))


@contextmanager
def decomposing(forward, backward):
    before = core._is_fwd_prim_enabled(), core._is_bwd_prim_enabled()
    core._set_prim_forward_enabled(forward)
    core._set_prim_backward_enabled(backward)
    paddle.set_flags({"FLAGS_prim_enable_dynamic": True})  # the count of real tokens is a free axis
    try:
        yield
    finally:
        paddle.set_flags({"FLAGS_prim_enable_dynamic": False})
        core._set_prim_forward_enabled(before[0])
        core._set_prim_backward_enabled(before[1])


@copying_kernels()
def train(pruned, static):
    """Return each step's loss and perplexity, and the trained model."""
    with seeded(SEED):
        model = Pretraining(pruned)
    if static:
        model = paddle.jit.to_static(model, full_graph=True, backend=None)
    optimiser, history = paddle.optimizer.Adam(1e-2, parameters=model.parameters()), []
    for batch in batches():
        token_loss, sentence_loss = model(*batch)
        loss = token_loss + sentence_loss
        loss.backward()
        optimiser.step()
        optimiser.clear_grad()
        history.append((float(loss), math.exp(float(token_loss))))
    return np.array(history), model


def operators(model):
    """Return the names of the operators in the forward and backward programs that trained the model."""
    program = model.forward.program_cache.last()[1][1].train_program
    parts = program.forward_program, program.backward_program
    return {op.name().removeprefix("pd_op.").rstrip("_") for part in parts for op in part.global_block().ops}


@pytest.fixture(scope="module", params=[pytest.param(False, marks=pytest.mark.slow), True], ids=["bert", "pruned"])
def pruned(request):
    return request.param


@pytest.fixture(scope="module")
def eager(pruned):
    history, _ = train(pruned, static=False)
    assert history[-1, 1] < 0.7 * history[0, 1]
    return history


@pytest.mark.parametrize(
    ("forward", "backward"),
    [(False, False), pytest.param(False, True, marks=pytest.mark.slow), (True, True)],
    ids=["whole", "backward", "both"],
)
def test_ten_steps_under_to_static_match_ten_eager_ones(pruned, eager, forward, backward):
    with decomposing(forward, backward):
        history, model = train(pruned, static=True)
        found = operators(model)
    np.testing.assert_allclose(history, eager, rtol=1e-5, atol=0)
    gradients = {f"{name}_grad" for name in COMPOSITES}
    assert found & COMPOSITES == (set() if forward else COMPOSITES)
    assert found & gradients == (set() if backward else gradients)
    assert "matmul" in found
    assert paddle.in_dynamic_mode()
