"""Tokens a second in training, beside PyTorch's on the same model, batches and cores.

Both train a classifier in float32 with AdamW and gradient clipping, as distillation does: no dropout, and frozen
embeddings. PyTorch runs in a process of its own, from an environment with `torch` and `transformers`, and the two
take turns.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

SHAPES = (40, 25), (6, 170)  # rows and tokens
STEPS, ROUNDS = 2, 4

Step = Callable[[np.ndarray], None]


def torch_step(name: str) -> Step:
    import torch
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(name).eval()
    model.base_model.embeddings.requires_grad_(False)
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-6, fused=True)

    def step(ids: np.ndarray) -> None:
        model(torch.from_numpy(ids)).logits.square().mean().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def slimline_step(name: str) -> Step:
    """The last layer computes every token, as PyTorch's does, though a classifier's training skips all but [CLS]."""
    from slimline.machine import prepare_for_paddle

    prepare_for_paddle(os.cpu_count() or 1)
    from compression_core import Head, Options
    from compression_core.models.loading import load_model
    from compression_core.models.model import freeze_embeddings
    from compression_core.models.source import open_source
    from slimline.framework import copying_kernels
    from slimline.training.distributed import Group
    from slimline.training.optimizer import Optimizer

    model = load_model(open_source(name), Head("SequenceClassification", ("a", "b"), reads="first"))
    freeze_embeddings(model, True)
    optimizer = Optimizer(model.network, Options(output_dir="unused"), "benchmark", Group())

    def step(ids: np.ndarray) -> None:
        with copying_kernels():
            optimizer.backward(
                model.forward({"input_ids": ids, "attention_mask": np.ones_like(ids)})[0].square().mean()
            )
            optimizer.step(1e-6, 1)

    return step


def seconds(step: Step, shape: tuple[int, ...]) -> float:
    ids, start = np.random.default_rng(0).integers(1000, 9000, shape), time.perf_counter()
    for _ in range(STEPS):
        step(ids)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--torch_python", help="the Python that has PyTorch; without it, this process is that side")
    arguments = parser.parse_args()
    if not arguments.torch_python:
        step = torch_step(arguments.model)
        for line in sys.stdin:
            print(seconds(step, tuple(map(int, line.split()))), flush=True)
        return
    command = [arguments.torch_python, __file__, arguments.model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        assert peer.stdin and peer.stdout
        step = slimline_step(arguments.model)
        for shape in SHAPES:
            times = []
            for _ in range(1 + ROUNDS):  # the first warms up
                print(*shape, file=peer.stdin, flush=True)
                times.append((float(peer.stdout.readline()), seconds(step, shape)))
            theirs, ours = STEPS * np.prod(shape) / np.median(times[1:], axis=0)
            print(f"{shape[0]} x {shape[1]}: Slimline {ours:.0f}, PyTorch {theirs:.0f}, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
