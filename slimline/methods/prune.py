"""`prune`: the core's pruner, on augmented training text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from compression_core.batches import Batch
from compression_core.models.model import Model
from compression_core.pruning.pruner import prune
from compression_core.task import Feature
from compression_core.terminal import say
from slimline.console import progress
from slimline.data.augmentation import AugmentedText, by_length
from slimline.data.task_data import TaskData
from slimline.machine import release_memory

TOKENS, LEAST_EXAMPLES = 24_000, 128
BATCH_TOKENS = 800


def prune_on_training_text(model: Model, data: TaskData) -> Model:
    """Return a reconstructed copy with at most `--keep_flops` of the encoder's FLOPs."""
    sample = AugmentedText(data, model.source.tokenizer).sample(TOKENS, LEAST_EXAMPLES)
    say(f"pruning to {data.options.keep_flops:.0%} of the FLOPs")
    return prune(model, pruning_batches(data, sample), data.options.keep_flops, data.task.outputs)


def pruning_batches(data: TaskData, sample: Sequence[Feature]) -> Iterator[Batch]:
    """Yield the sample as batches for a `Pruner`, giving back the memory of each one's backward pass."""
    for group in progress(by_length(sample, BATCH_TOKENS), "Fisher information"):
        yield data.signature.collate(group)
        release_memory()
