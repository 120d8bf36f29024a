"""Compress a reranker: a cross-encoder that scores a query with each of its candidate passages."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from compression_core import Head, InputError, Output, Task, folder_package, option, run_script
from compression_core.retrieval.options import RetrievalOptions

if TYPE_CHECKING:
    from compression_core.models.source import Source

SERVING = """```python
from sentence_transformers import CrossEncoder

model = CrossEncoder("best", backend="onnx")  # this folder
print(model.predict([("A query?", "One passage."), ("A query?", "Another passage.")]))
```"""
STUDENTS = {
    "cross-encoder/ms-marco-MiniLM-L4-v2": 7.1e6,
    "cross-encoder/ms-marco-MiniLM-L6-v2": 10.6e6,
    "cross-encoder/ms-marco-MiniLM-L2-v2": 3.6e6,
}


@dataclass(frozen=True)
class RerankingOptions(RetrievalOptions):
    top_k: int = option(20, "how many candidates BM25 finds for each query of a corpus", least=2)


OPTIONS = RerankingOptions


def build_task(options: RerankingOptions, source: Source) -> Task:
    from .data import read_data
    from .evaluator import Evaluator
    from .loss import listwise_loss

    if source.head_kind != "SequenceClassification" or len(source.labels) != 1:
        raise InputError(
            f"{source.name} is not a cross-encoder with one output; name a trained one, "
            "or use `slimline embed` for an embedder and `slimline seq-cls` for a classifier"
        )
    settings = {
        "task": Path(__file__).resolve().parent.name,
        "problem_type": None,
        "id2label": {"0": source.labels[0]},
        "max_seq_length": options.max_seq_length or source.default_length,
        "truncation_side": source.truncation_side,
        "top_k": options.top_k,
        "score_activation": _activation(source),
        **({"metric": options.metric} if options.metric else {}),
    }
    evaluator = Evaluator(settings, source.tokenizer)
    return Task(
        splits=read_data(options, settings),
        head=Head("SequenceClassification", source.labels, "regression", reads="first"),
        outputs=(Output("logits", "regression"),),
        evaluator=evaluator,
        metrics=evaluator.metrics,
        settings=settings,
        label_counts=lambda _: {},
        loss=listwise_loss,
        students=STUDENTS,
        serving=("text-ranking", SERVING),
    )


def _activation(source: Source) -> str:
    """Return what `CrossEncoder` applies to the logits, if it gives the model its texts as they are."""
    from compression_core.models.config import CROSS_ENCODER_FILE, CROSS_ENCODER_KEY, read_json

    from .evaluator import ACTIVATIONS

    saved = source.fetched(CROSS_ENCODER_FILE)
    if saved and read_json(saved).get("default_prompt_name"):
        raise InputError(f"{saved}: default_prompt_name is not supported; remove it, and put it in your queries")
    named = source.config.get(CROSS_ENCODER_KEY, {}).get("activation_fn", "Sigmoid")
    if (activation := named.rpartition(".")[2]) not in ACTIVATIONS:
        raise InputError(f"{source.name}: the activation {named} is not supported; use one of {', '.join(ACTIVATIONS)}")
    return activation


def main(argv: Sequence[str] | None = None) -> int:
    return run_script(build_task, argv, description=__doc__, options=OPTIONS)


if __name__ == "__main__":
    __package__ = folder_package(__file__)
    sys.exit(main())
