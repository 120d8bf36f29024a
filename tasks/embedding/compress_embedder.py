"""Compress a sentence-transformers embedder, so that its vectors still fit the index that you have."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compression_core import Head, InputError, Output, Task, folder_package, option, run_script
from compression_core.retrieval.options import RetrievalOptions

if TYPE_CHECKING:
    from compression_core.models.source import Source

SERVING = """```python
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("best", backend="onnx")  # this folder
print(model.encode_query(["Some query?"]))
```

"""
SIDES = {
    "both": "Its vectors are in the original's space, for queries and for documents.",
    "queries": "**It is for queries alone.** Encode documents with the original, whose index these vectors fit.",
}


@dataclass(frozen=True)
class EmbeddingOptions(RetrievalOptions):
    encode: str = option("both", "what the model will encode; for queries alone it can be smaller", choices=[*SIDES])
    query_prompt: str | None = option(None, "the text before each query, in place of the model's own")
    document_prompt: str | None = option(None, "the text before each passage, likewise")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("train_file", "dev_file", "test_file", "label_column", "input_infer_model_path"):
            if getattr(self, name):
                raise InputError(f"an embedder takes no --{name}; give its model, with --dataset or --corpus_file")
        if not self.has_corpus:
            raise InputError("there is no data to work on; give --dataset, or --corpus_file")


OPTIONS = EmbeddingOptions


def build_task(options: EmbeddingOptions, source: Source) -> Task:
    from .data import read_data
    from .evaluator import Evaluator
    from .modules import HEAD, prompt_ids, read_modules, served_files
    from .outputs import Embedding, contrastive_loss

    modules, weights = read_modules(source)
    given = {"query": options.query_prompt, "document": options.document_prompt}
    modules["prompts"] = modules["prompts"] | {name: text for name, text in given.items() if text is not None}
    excluded = [] if modules["include_prompt"] else prompt_ids(modules["prompts"], source.tokenizer)
    if excluded and options.prune_embeddings:
        raise InputError(f"{source.name} finds its prompts by their token ids; leave out --prune_embeddings")
    settings = {
        "task": Path(__file__).resolve().parent.name,
        "problem_type": None,
        "id2label": {},
        "max_seq_length": options.max_seq_length or source.default_length,
        "truncation_side": source.truncation_side,
        "encode": options.encode,
        **modules,
        **({"metric": options.metric} if options.metric else {}),
    }

    def build(backbone: Any) -> Any:
        from .model import Embedder  # only now, because it imports Paddle

        return Embedder(backbone, modules, weights, excluded)

    reads: Any = "first" if modules["pooling"] == ["cls"] and not excluded else "all"
    evaluator = Evaluator(settings, source.tokenizer)
    return Task(
        splits=read_data(options, settings, source),
        head=Head(HEAD, reads=reads, build=build, settings=modules, pretrained=True, projection="projection"),
        outputs=(Output("sentence_embedding", Embedding()),),
        evaluator=evaluator,
        metrics=evaluator.metrics,
        settings=settings,
        label_counts=lambda _: {},
        loss=contrastive_loss,
        files=served_files(settings, weights),
        serving=("sentence-similarity", SERVING + SIDES[options.encode]),
    )


def main(argv: Sequence[str] | None = None) -> int:
    return run_script(build_task, argv, description=__doc__, options=OPTIONS)


if __name__ == "__main__":
    __package__ = folder_package(__file__)
    sys.exit(main())
