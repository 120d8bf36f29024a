"""Paddle's process-wide state, changed for the length of a block and always put back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import paddle


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Paddle inside the block, then let its random numbers go on from where they were."""
    states = {device: paddle.get_rng_state(device) for device in {"cpu", paddle.get_device()}}
    paddle.seed(seed)
    try:
        yield
    finally:
        for device, state in states.items():
            paddle.set_rng_state(state, device)


@contextmanager
def copying_kernels() -> Iterator[None]:
    """Make slices and transposes copies, not views, which the CPU kernels read several times more slowly."""
    before = paddle.get_flags("FLAGS_use_stride_kernel")
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        yield
    finally:
        paddle.set_flags(before)
