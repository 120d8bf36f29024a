"""The cost model: a model's inference time, from its sizes. Unlike a short timing, it gives every run the same."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from compression_core.models.encoder_config import EncoderConfig
from compression_core.pruning.flops import FlopCounter
from compression_core.pruning.sublayers import Sublayer, sublayers
from slimline.machine import describe_hardware

# In the time of one float multiply-add in a large matmul. Fitted to 22 INT8 models on AVX2, to ±25%.
INT8_COST = {False: 0.5, True: 0.25}  # of an integer one, without VNNI and, by its instruction count, with it
WEIGHT_READING = 7.5  # reading a matrix, once a batch, takes as long as multiplying so many tokens by it
NORM_COST = 95  # for each value of a hidden state: a sublayer's sum, norm and quantisation
UNIT_COST = 55  # for each value that a head or a neuron gives: its dequantisation, activation and layout
KEY_COST = 2.5  # for each value of each key that a token attends to
CALL_COST = 4.4e6  # of starting a sublayer's operators, once a batch
BATCH_1_WEIGHT = 0.2  # in the cost at any batch size, since most servers see single rows too


def int8_cost() -> float:
    return INT8_COST[describe_hardware()["vnni"]]


@dataclass(frozen=True)
class CostModel:
    """Costs are for one row of dev's lengths."""

    lengths: FlopCounter
    batch_size: int
    matmul_cost: float  # of one multiply-add

    @property
    def batches_a_row(self) -> float:
        return (1 - BATCH_1_WEIGHT) / self.batch_size + BATCH_1_WEIGHT

    @property
    def of_call(self) -> float:
        return CALL_COST * self.batches_a_row

    def of_unit(self, sublayer: Sublayer, config: EncoderConfig, share: float = 1.0) -> float:
        """Return the cost of a head or a neuron, in a layer that this share of the tokens reaches."""
        tokens, size = self._tokens(sublayer.layer, config, share), config.head_size
        values = 4 * size if sublayer.is_attention else config.ffn_matrices - 1
        weights = config.hidden_size * (4 * size if sublayer.is_attention else config.ffn_matrices)
        keys = size * share * self.lengths.mean_keys if sublayer.is_attention else 0
        matmuls = self.matmul_cost * weights * (tokens + WEIGHT_READING * self.batches_a_row)
        return matmuls + tokens * (UNIT_COST * values + KEY_COST * keys)

    def of_norms(self, layer: int, config: EncoderConfig, share: float = 1.0) -> float:
        return 2 * NORM_COST * config.hidden_size * self._tokens(layer, config, share)

    def total(self, config: EncoderConfig, token_shares: Sequence[float] = ()) -> float:
        """With token pruning, `token_shares` are those that reach each layer."""
        shares = token_shares or [1.0] * len(config.heads)
        units = sum(s.count(config) * self.of_unit(s, config, shares[s.layer]) for s in sublayers(config))
        calls = sum(bool(s.count(config)) for s in sublayers(config)) + len(config.gates) + 1
        norms = sum(self.of_norms(layer, config, share) for layer, share in enumerate(shares))
        return units + calls * self.of_call + norms + NORM_COST * config.hidden_size * self.lengths.mean_length

    def in_float(self) -> CostModel:
        return replace(self, matmul_cost=1.0)

    def _tokens(self, layer: int, config: EncoderConfig, share: float) -> float:
        return 1 if layer >= config.cls_only_from(self.lengths.head_reads_cls) else share * self.lengths.mean_length
