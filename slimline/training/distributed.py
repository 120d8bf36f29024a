"""Data parallelism under Paddle's launcher, on Paddle's collectives.

The first process runs the whole pipeline. The others wait for it to train, and take a share of each step's batches.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor
from paddle import distributed as collectives

from compression_core.errors import CheckError, InputError
from compression_core.task import Task
from slimline.framework import on_device
from slimline.machine import process_count, process_rank

PATIENCE = 600  # seconds for which the first process waits for another
Item = TypeVar("Item")


class Group:
    """A single process, for which every collective does nothing."""

    size = 1

    def broadcast(self, value: Any) -> Any:
        """Return the first process's `value`."""
        return value

    def shard(self, items: Iterable[Item]) -> Iterator[Item]:
        """Return this process's share."""
        return itertools.islice(items, process_rank() % self.size, None, self.size)

    def gather(self, value: Item) -> list[Item]:
        """Return every process's `value`."""
        return [value]

    def max(self, values: np.ndarray) -> np.ndarray:
        return np.max(self.gather(values), axis=0)

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Give each parameter the sum of its gradients."""


class _AllProcesses(Group):
    def __init__(self) -> None:
        self.size, self._barriers = process_count(), 0
        self._store = paddle.base.core.create_or_get_global_tcp_store()

    def broadcast(self, value: Any) -> Any:
        holder = [value]
        with self.together():
            collectives.broadcast_object_list(holder, src=0)
        return holder[0] if process_rank() else value

    def gather(self, value: Item) -> list[Item]:
        values: list[Item] = []
        with self.together():
            collectives.all_gather_object(values, value)
        return values

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """This is what Paddle prescribes in place of `DataParallel`'s hooks, which do not support QAT's `PyLayer`s."""
        from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients_with_group

        reached = self.max(np.array([parameter.grad is not None for parameter in parameters]))
        for parameter in itertools.compress(parameters, reached):
            if parameter.grad is None:  # this process had no batch
                parameter.grad = paddle.zeros_like(parameter)
        fused_allreduce_gradients_with_group(parameters, None, scale=1.0)

    def together(self) -> AbstractContextManager[None]:
        """Wait for the others, asleep, since collectives time out. Return the device that the backend sends from."""
        self._barriers += 1
        deadline = math.inf if process_rank() else time.monotonic() + PATIENCE
        arrived, pause = self._store.add("slimline/arrivals", 1), 1e-4
        while arrived < self._barriers * self.size:
            if time.monotonic() > deadline:
                raise CheckError("another process has been lost; run the same command again, and it goes on from here")
            time.sleep(pause := min(1.2 * pause, 0.2))
            arrived = self._store.add("slimline/arrivals", 0)
        return on_device("cpu" if collectives.get_backend().lower() == "gloo" else "gpu")


_all: _AllProcesses | None = None
_shared_task: Task | None = None


@contextmanager
def process_group(fingerprint: str) -> Iterator[Group]:
    """Connect the processes, and check that all have the same run."""
    global _all, _shared_task
    if process_count() == 1:
        yield Group()
        return
    if not collectives.is_initialized():
        # Paddle's default server crashes the first process if another disconnects just as it shuts down.
        paddle.set_flags({"FLAGS_tcp_store_using_libuv": False})
        device = paddle.get_device()
        collectives.init_parallel_env()
        paddle.set_device(device)  # under NCCL, that call switches to the GPU
    _all = _all or _AllProcesses()
    if len({*_all.gather(fingerprint)}) > 1:
        raise InputError("the processes were given different options, models or data; give them all the same")
    try:
        yield _all
    finally:
        _shared_task = None
    with _all.together():
        collectives.barrier()  # the store lives in the first process, which must not leave before the others


def share_training_for(task: Task) -> None:
    """Let the other processes help with this task, which they have too."""
    global _shared_task
    _shared_task = task if process_count() > 1 else None


def group_for(task: Task) -> Group:
    return _all if _all and task is _shared_task else Group()
