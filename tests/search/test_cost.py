"""The cost model."""

from dataclasses import replace

from compression_core.models.encoder_config import EncoderConfig
from compression_core.pruning.flops import FlopCounter
from slimline.candidates.cost import CostModel


def test_batch_1_favours_fewer_layers_and_a_large_batch_fewer_tokens():
    deep = EncoderConfig(256, 64, (2,) * 12, (512,) * 12, gates=(2,))
    shallow = replace(deep, heads=(4,) * 4, neurons=(1024,) * 4, gates=())

    def ratio(batch_size):
        costs = CostModel(FlopCounter(20, 24, False), batch_size, 0.5)
        return costs.total(deep, [1, 1, *[0.2] * 10]) / costs.total(shallow)

    assert ratio(32) < 1 < ratio(1)
