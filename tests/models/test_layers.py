"""Our linear layer and norm give what Paddle's do, gradients included."""

import numpy as np
import paddle
import pytest
from jobs import assert_equal

from compression_core.models.layers import LayerNorm, Linear


@pytest.mark.parametrize("shape", [(7, 12), (2, 5, 12)])
@pytest.mark.parametrize(("kind", "sizes"), [(Linear, (12, 9)), (LayerNorm, (12, 1e-5))])
def test_outputs_and_gradients_are_paddles(kind, sizes, shape):
    random, results = np.random.default_rng(0), []
    layers = kind(*sizes), kind.__base__(*sizes)
    for pair in zip(*(layer.parameters() for layer in layers), strict=True):
        values = random.normal(size=pair[0].shape).astype("f4")
        for parameter in pair:
            parameter.set_value(values)
    given = random.normal(1, 2, shape).astype("f4")
    for layer in layers:
        tokens = paddle.to_tensor(given, stop_gradient=False)
        (output := layer(tokens)).sin().sum().backward()
        results.append([output, tokens.grad, layer.weight.grad, layer.bias.grad])
    for ours, theirs in zip(*results, strict=True):
        assert_equal(ours.numpy(), theirs.numpy(), 1e-4)
