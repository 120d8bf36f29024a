"""Several processes under Paddle's launcher. The first runs the job, and the others wait to help with `shared` work.

Outside such work, and in a single process, each function here does what it would for a team of one. So whatever is not
shared gives the same result, on the first process alone.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor, distributed

from compression_core.errors import InputError
from compression_core.job import Job
from compression_core.machine import process_count, process_rank
from compression_core.models.framework import on_device
from compression_core.models.model import Model, weights_of
from compression_core.task import Task
from compression_core.terminal import complain

SILENCE = 120  # seconds without a sign of life, after which a process counts as lost

Item = TypeVar("Item")
Work = TypeVar("Work", bound=Callable[..., Any])


@dataclass
class _Team:
    store: Any = None  # Paddle's table of counters, which lives in the first process
    lock: threading.Lock = field(default_factory=threading.Lock)
    meetings: int = 0
    task: Task | None = None  # the one that the others have too
    working: bool = False
    leaving: threading.Event = field(default_factory=threading.Event)


_team = _Team()


class _Dismissed(Exception):
    """The rest of the shared work is the first process's."""


@contextmanager
def assembled(fingerprint: str) -> Iterator[None]:
    """Connect the processes, check that all have the same run, and watch over them. The block ends with `disband`."""
    if process_count() == 1:
        yield
        return
    if not distributed.is_initialized():
        # Paddle's default server crashes the first process if another disconnects just as it shuts down.
        paddle.set_flags({"FLAGS_tcp_store_using_libuv": False})
        device = paddle.get_device()
        distributed.init_parallel_env()
        paddle.set_device(device)  # under NCCL, that call switches to the GPU
    _team.store, _team.leaving = paddle.base.core.create_or_get_global_tcp_store(), threading.Event()
    watcher = threading.Thread(target=_watch, args=(_team.leaving,), daemon=True)
    watcher.start()
    try:
        with _working():
            strangers = total(np.array([told(fingerprint) != fingerprint], np.int64))[0]
        if strangers:
            raise InputError("the processes were given different options, models or data; give them all the same")
        yield
    finally:
        _team.leaving.set()
        watcher.join(10)  # a thread that is still inside Paddle when Python ends aborts the process
        _team.task = None


def enlist(job: Job) -> None:
    """Let the others help with this job, which they have too."""
    _team.task = job.task if process_count() > 1 else None


def disband(report: dict[str, Any]) -> None:
    """End the others' wait, with the run's result."""
    with _working():
        told(report)
        _leave()


def assist(model: Model | None, job: Job) -> dict[str, Any]:
    """Take part in the first process's shared work until its run ends, and return its report."""
    while True:
        with _working(), suppress(_Dismissed):
            order: Any = told(None)
            if isinstance(order, dict):
                _leave()
                return order
            module, name, count, options, shape, weights = order
            assert model is not None
            given = model.with_weights(shape, weights), replace(job, options=replace(job.options, **options))
            del order, weights
            getattr(importlib.import_module(module), name)(*given, *[None] * count)


def shared(work: Work) -> Work:
    """Have every process call a function of a model and a job. The others get None for its further arguments."""

    @functools.wraps(work)
    def call(model: Model, job: Job, *more: Any) -> Any:
        if _team.working or job.task is not _team.task:
            return work(model, job, *more)
        with _working():
            options = asdict(job.options)
            told((work.__module__, work.__name__, len(more), options, model.shape, weights_of(model.network)))
            return work(model, job, *more)

    return call  # type: ignore[return-value]


def leads() -> bool:
    return process_rank() == 0


def size() -> int:
    return process_count() if _team.working else 1


def dismiss() -> None:
    """End the shared work here for all but the first process."""
    if _team.working and not leads():
        raise _Dismissed
    _team.working = False


def my_share(items: Iterable[Item]) -> Iterator[Item]:
    return itertools.islice(items, process_rank() % size(), None, size())


def told(value: Item) -> Item:
    """Return the first process's `value`."""
    if not _team.working:
        return value
    _meet()
    holder = [value if leads() else None]
    with _on_the_wire():
        distributed.broadcast_object_list(holder, src=0)
    return value if leads() else holder[0]  # type: ignore[return-value]


def total(array: np.ndarray) -> np.ndarray:
    """Return the sum of every process's `array`."""
    return _reduced(array, distributed.ReduceOp.SUM)


def largest(array: np.ndarray) -> np.ndarray:
    return _reduced(array, distributed.ReduceOp.MAX)


def sum_gradients(parameters: Sequence[Tensor]) -> None:
    """Give each parameter the sum of its gradients. One that no process has a gradient for is left without."""
    if _team.working:
        reached = total(np.array([parameter.grad is not None for parameter in parameters], np.int64))
        for parameter in itertools.compress(parameters, reached):
            if parameter.grad is None:
                parameter.grad = paddle.zeros_like(parameter)
            distributed.all_reduce(parameter.grad)


def copy_from_the_first(parameters: Sequence[Tensor]) -> None:
    if _team.working:
        _meet()
        for parameter in parameters:
            distributed.broadcast(parameter, src=0)


def _reduced(array: np.ndarray, operation: Any) -> np.ndarray:
    if not (_team.working and array.size):
        return array
    _meet()
    with _on_the_wire():
        tensor = paddle.to_tensor(np.ascontiguousarray(array))
        distributed.all_reduce(tensor, operation)
    return tensor.numpy()


def _on_the_wire() -> Any:
    """NCCL sends only what is on a GPU."""
    return on_device("cpu" if distributed.get_backend().lower() == "gloo" else "gpu")


@contextmanager
def _working() -> Iterator[None]:
    _team.working = process_count() > 1
    try:
        yield
    finally:
        _team.working = False


def _count(name: str, more: int) -> int:
    with _team.lock:
        return int(_team.store.add(f"slimline/{name}", more))


def _meet() -> None:
    """Wait for the others, asleep. Paddle's own operations give up on a process that comes late, as the first does."""
    _team.meetings += 1
    arrived, pause = _count("arrivals", 1), 1e-4
    while arrived < _team.meetings * process_count():
        time.sleep(pause := min(1.2 * pause, 0.2))
        arrived = _count("arrivals", 0)


def _leave() -> None:
    """Stop watching, and let every process do so before the first takes the counters away."""
    _team.leaving.set()
    if _team.working:
        _meet()
        with _on_the_wire():
            distributed.barrier()


def _watch(leaving: threading.Event) -> None:
    """End this process if another is lost. The launcher does that sooner, but only on the same machine."""
    beats, silent = np.zeros(process_count()), np.zeros(process_count())
    with suppress(Exception):  # the counters have gone with the first process
        while silent.max() < SILENCE and not leaving.wait(1):
            now = np.array([_count(f"beats/{rank}", int(rank == process_rank())) for rank in range(len(beats))])
            beats, silent = now, (silent + 1) * (now == beats)
    if not leaving.is_set():
        complain(f"process {silent.argmax()} has been lost; run the same command again, and it goes on from here")
        os._exit(1)
