"""Where a batch's tokens are: as rows of one matrix, and in the padded layout that attention needs."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import paddle
from paddle import Tensor

from compression_core.outputs import MASKED


class Packing:
    """Moves values between the padded layout [batch, length, ...] and rows of real tokens."""

    def __init__(self, real: Tensor, whole: Packing | None = None, numbers: Tensor | None = None) -> None:
        """Once tokens have been dropped, `whole` is the packing from before any was.

        `numbers` then gives each of its tokens its row here, counted from 1, or else 0.
        """
        self.real, self.whole, self.numbers = real, whole, numbers
        flat = real.reshape([-1])
        self.rows = paddle.nonzero(flat).reshape([-1])
        # A padded position borrows the row before it. It is a masked key, and nothing reads its output.
        self.slots = paddle.clip(paddle.cumsum(flat.astype("int64")) - 1, min=0)
        self.size = list(real.shape) if paddle.in_dynamic_mode() else list(paddle.shape(real).unbind())

    def pack(self, padded: Tensor) -> Tensor:
        return paddle.gather(padded.flatten(0, 1), self.rows)

    def pad(self, packed: Tensor) -> Tensor:
        return paddle.gather(packed, self.slots).reshape([*self.size, packed.shape[-1]])

    def first(self, packed: Tensor) -> Tensor:
        return paddle.gather(packed, self.slots.reshape(self.size)[:, 0])

    @cached_property
    def mask(self) -> Tensor:
        return ((1.0 - self.real.astype("float32")) * MASKED).unsqueeze([1, 2])

    @cached_property
    def positions(self) -> Tensor:
        """Where each token stood in its sequence: [batch, length], or [1, length] while none has been dropped."""
        if self.whole is None:
            return paddle.cumsum(paddle.ones_like(self.real[:1], dtype="int64"), axis=1) - 1
        before = self.whole.pack(paddle.cumsum(self.whole.real.astype("int64"), axis=1) - 1)
        kept = paddle.gather(before, paddle.nonzero(self.numbers).reshape([-1]))
        return paddle.gather(kept, self.slots).reshape(self.size)

    def token_indices(self, packed: Tensor | np.ndarray) -> np.ndarray:
        """Return which of the batch's real tokens the rows are: all that are left, or each sequence's first."""
        indices = np.arange(len(self.rows)) if self.numbers is None else np.flatnonzero(self.numbers.numpy())
        return indices if len(packed) == len(indices) else indices[self.slots.reshape(self.size)[:, 0].numpy()]

    def row_counts(self, packed: Tensor | np.ndarray) -> np.ndarray:
        """Return how many of the rows each sequence has."""
        counts = self.real.numpy().sum(axis=1)
        return np.ones_like(counts) if len(packed) == len(counts) else counts

    def keeping(self, packed: Tensor, wanted: Tensor) -> tuple[Tensor, Packing]:
        """Return the rows that are `wanted` or first in their sequence, with their own, shorter layout."""
        real = self.real.astype("int64")
        firsts = self.pack((paddle.cumsum(real, axis=1) == 1).astype("int64"))
        kept = paddle.maximum(wanted.astype("int64"), firsts)
        counts = (paddle.gather(kept, self.slots).reshape(self.size) * real).sum(axis=1, keepdim=True)
        numbers = paddle.cumsum(kept) * kept
        if self.numbers is not None:
            numbers = paddle.gather(paddle.concat([paddle.zeros([1], "int64"), numbers]), self.numbers)
        packing = Packing(paddle.arange(counts.max(), dtype="int64").unsqueeze(0) < counts, self.whole or self, numbers)
        return paddle.gather(packed, paddle.nonzero(kept).reshape([-1])), packing

    def restore(self, packed: Tensor, filler: Tensor) -> Tensor:
        """Return the rows in the batch's own padded layout, with `filler` for each token that was dropped."""
        if self.whole is None:
            return self.pad(packed)
        return self.whole.pad(paddle.gather(paddle.concat([filler.unsqueeze(0), packed]), self.numbers))
