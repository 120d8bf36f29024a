"""Saving a model as a Paddle inference graph, and the three ways to run one."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.static import InputSpec

from compression_core.batches import Arrays, Runner, Signature
from compression_core.errors import InputError
from compression_core.models.model import Model, as_outputs

InputTypes = str | Mapping[str, str]
"""The type of all of a graph's inputs, or of each."""

Forward = Callable[[dict[str, Tensor]], tuple[Tensor, ...]]


def input_specs(signature: Signature, dtype: str) -> list[InputSpec]:
    """Return the model's named inputs, with free batch and length axes."""
    return [InputSpec([None, None], dtype, name) for name in signature.inputs]


def save_paddle_graph(
    model: Model, signature: Signature, input_dtype: str, prefix: Path, *, baseline: bool = False
) -> None:
    """Write `prefix.json` and `prefix.pdiparams`. In a `baseline`, the last layer computes every position."""
    model = model.copy(share_weights=True)
    model.encoder.cls_only = model.head_reads_cls and not baseline
    network = model.network

    def forward(inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Rows that are padded on the left are rolled to their first real token, as in the ONNX graph."""
        mask = inputs["attention_mask"]
        shifts = paddle.argmax(mask, axis=1, keepdim=True)
        results = as_outputs(network(**{name: _rolled(values, shifts, mask) for name, values in inputs.items()}))
        pairs = zip(signature.outputs, results, strict=True)
        return tuple(_rolled(values, -shifts, mask) if output.per_position else values for output, values in pairs)

    save_traced(network, forward, input_specs(signature, input_dtype), prefix)


def _rolled(values: Tensor, shifts: Tensor, mask: Tensor) -> Tensor:
    """Return `values` [batch, length, ...] with each row moved to the left, and round, by its shift."""
    ones = paddle.ones_like(mask)
    rows, positions, size = paddle.cumsum(ones, axis=0) - 1, paddle.cumsum(ones, axis=1) - 1, ones.sum(1, keepdim=True)
    return paddle.gather_nd(values, paddle.stack([rows, (positions + shifts + size) % size], axis=2))


def save_traced(network: nn.Layer, forward: Forward, specs: Sequence[InputSpec], prefix: Path) -> None:
    """Save `forward`, which gets its inputs by name and uses the weights of `network`."""
    tracer = paddle.base.framework._dygraph_tracer()
    was_training = tracer._train_mode
    try:
        traced = _Traced(network, forward, [spec.name for spec in specs])
        traced.eval()
        paddle.jit.save(paddle.jit.to_static(traced, input_spec=[list(specs)], full_graph=True), str(prefix))
    except ValueError as error:
        if "feed_var" not in str(error):
            raise
        raise InputError(
            "the model's `forward` ignores one of its inputs, so it cannot be exported; pass all of them on to the "
            "backbone, `token_type_ids` too"
        ) from error
    finally:
        tracer._train_mode = was_training  # `eval` switches this mode for the whole process
    Path(f"{prefix}.pdiparams.info").unlink(missing_ok=True)


class _Traced(nn.Layer):
    def __init__(self, network: nn.Layer, body: Forward, names: list[str]) -> None:
        super().__init__()
        self.network, self.body, self.names = network, body, names

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return self.trace(tensors)

    @paddle.jit.not_to_static  # run as it is: Paddle's rewriting of Python source is slow, and trips on much of it
    def trace(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        # Models are written for int64 ids, whatever the graph takes.
        widened = [t.astype("int64") if "int32" in str(t.dtype).lower() else t for t in tensors]
        with _short_call_stacks():
            return self.body(dict(zip(self.names, widened, strict=True)))


@contextmanager
def _short_call_stacks() -> Iterator[None]:
    """Paddle notes the whole Python stack on each operator that it traces, which is slow, and saves none of it."""
    before = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 1
    try:
        yield
    finally:
        del sys.tracebacklimit
        if before is not None:
            sys.tracebacklimit = before


def paddle_runtimes(
    prefix: Path, input_dtype: InputTypes, names: Sequence[str], threads: int
) -> dict[str, Callable[[], Runner]]:
    """Return, by runtime, a function that loads the saved graph. Every runner holds its own copy of the weights."""
    return {
        "paddle_inference": lambda: predictor_runner(prefix, input_dtype, threads),
        "jit_load": lambda: jit_runner(prefix, input_dtype, names),
        "executor": lambda: executor_runner(prefix, input_dtype),
    }


def predictor_runner(prefix: Path, input_dtype: InputTypes, threads: int, *, onednn: bool = False) -> Runner:
    """Return the saved graph in the Paddle Inference predictor."""
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_gpu()
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(threads)
    config.enable_onednn() if onednn else config.disable_onednn()
    predictor = paddle.inference.create_predictor(config)

    def run(inputs: Arrays) -> list[np.ndarray]:
        for name in predictor.get_input_names():
            predictor.get_input_handle(name).copy_from_cpu(_typed(inputs, name, input_dtype))
        try:
            predictor.run()
        finally:  # a predictor leaves the whole process on one thread, training included
            paddle.base.core.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
        return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]

    return run


def jit_runner(prefix: Path, input_dtype: InputTypes, names: Sequence[str]) -> Runner:
    """Return the saved graph as `paddle.jit.load` reloads it. That binds inputs by position."""
    layer = paddle.jit.load(str(prefix))
    layer._is_test = True

    def run(inputs: Arrays) -> list[np.ndarray]:
        with paddle.no_grad():
            results = layer(*(paddle.to_tensor(_typed(inputs, name, input_dtype)) for name in names))
        return [result.numpy() for result in as_outputs(results)]

    return run


def executor_runner(prefix: Path, input_dtype: InputTypes) -> Runner:
    """Return the saved graph in the static executor."""
    executor, scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.Scope()
    with static_mode(), paddle.static.scope_guard(scope):
        program, names, fetches = paddle.static.load_inference_model(str(prefix), executor)

    def run(inputs: Arrays) -> list[np.ndarray]:
        feed = {name: _typed(inputs, name, input_dtype) for name in names}
        with static_mode():
            return executor.run(program, feed=feed, fetch_list=fetches, scope=scope)

    # Paddle keeps every scope, and so the weights in it, until the process ends.
    weakref.finalize(run, scope.erase, scope.local_var_names()).atexit = False
    return run


def static_mode() -> AbstractContextManager[None]:
    """Leave eager mode for a block. Unlike `enable_static`, this cannot be left switched on."""
    return paddle.base.framework._dygraph_guard(None)


def _typed(inputs: Arrays, name: str, types: InputTypes) -> np.ndarray:
    return inputs[name].astype(types if isinstance(types, str) else types[name])
