"""Paddle's process-wide state, changed for the length of a block and always put back."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import paddle
from paddle import nn

from compression_core.errors import InputError
from compression_core.options import Options
from slimline.machine import process_count


def training_device(options: Options) -> str:
    """Return where training runs, if it can run there as the options ask."""
    built = paddle.is_compiled_with_cuda()
    found = built and paddle.device.cuda.device_count() > 0
    lack = "Paddle finds none; check the driver and CUDA_VISIBLE_DEVICES" if built else "this Paddle is built for CPUs"
    lack += "" if built else "; install paddlepaddle-gpu in its place"
    over_gloo = os.environ.get("PADDLE_DISTRI_BACKEND") == "gloo"
    if found and process_count() > 1 and over_gloo:
        found, lack = False, "gloo joins only CPUs; start the launcher without PADDLE_DISTRI_BACKEND"
    elif found and process_count() > 1 and options.device == "cpu":
        raise InputError("several processes on CPUs need PADDLE_DISTRI_BACKEND=gloo; set it, or give --device gpu")
    if options.device == "gpu" and not found:
        raise InputError(f"--device gpu needs a GPU, but {lack}, or give --device cpu")
    if options.half_precision and not found:
        raise InputError(f"--{options.half_precision} needs a GPU, but {lack}, or leave the option out")
    least = 8 if options.bf16 else 7  # on an older GPU, Paddle would quietly train in float32
    if options.half_precision and paddle.device.cuda.get_device_capability()[0] < least:
        raise InputError(f"--{options.half_precision} needs a GPU of compute capability {least}.0; leave it out")
    return options.device or ("gpu" if found else "cpu")


@contextmanager
def on_device(device: str, *networks: nn.Layer) -> Iterator[None]:
    """Inside the block, new tensors and the weights of `networks` are on the device."""
    before = paddle.get_device()

    def move(place: str) -> None:
        paddle.set_device(place)
        for network in networks:
            network.to(device=place)

    if moves := not before.startswith(device):
        move(device)
    try:
        yield
    finally:
        if moves:
            move(before)


@contextmanager
def copying_kernels() -> Iterator[None]:
    """Make slices and transposes copies, not views, which the CPU kernels read several times more slowly."""
    before = paddle.get_flags("FLAGS_use_stride_kernel")
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        yield
    finally:
        paddle.set_flags(before)
