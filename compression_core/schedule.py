"""The learning rate at each step."""

from __future__ import annotations

import math

from compression_core.options import Options


def learning_rate(options: Options, step: float, steps: int) -> float:
    """Return the rate for `step`, counted from 0, in a run of `steps` steps."""
    peak, kind = options.learning_rate, options.lr_scheduler_type
    warmup = options.warmup_steps or math.floor(round(options.warmup_ratio * steps, 6))
    if step < warmup and kind != "constant":
        return peak * step / warmup
    done = (step - warmup) / max(1, steps - warmup)
    if kind == "linear":
        return peak * (1 - done)
    if kind == "cosine":
        return peak * (1 + math.cos(2 * math.pi * options.num_cycles * done)) / 2
    if kind == "polynomial":
        return options.lr_end + (peak - options.lr_end) * (1 - done) ** options.power
    return peak
