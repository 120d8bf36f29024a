"""`best/README.md`, the model card. It is made from the report's figures, and quotes none of the user's data."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from compression_core.downloads import downloading
from compression_core.models.families import HEAD_KINDS
from compression_core.models.source import Source
from compression_core.task import Task
from slimline.report.summary import describe_best

_PIPELINES = {
    "SequenceClassification": ("text-classification", '"Some text."'),
    "TokenClassification": ("token-classification", '"Some text.", aggregation_strategy="first"'),
    "QuestionAnswering": ("question-answering", 'question="Who?", context="Some text.", max_answer_len=30'),
}


def render_card(
    report: dict[str, Any], source: Source, licence: str | None, task: Task, original: dict[str, Any]
) -> str:
    """`original` tells `slimline check` where the model is that this one was compared with."""
    best, options = report["best"], report["options"]
    parts = [model for model in report["candidates"] if model["name"] in (best["name"], *best.get("stages", ()))]
    record = {"original": original, **{key: options[key] for key in ("max_metric_drop", "max_class_drop")}}
    record |= {key: round(best[key], 4) for key in ("drop", "agreement") if best[key] is not None}
    pipeline, example = _PIPELINES.get(head_kind := task.head.kind, (None, None))
    pipeline, serving = task.serving or (pipeline, None)
    front_matter = {
        "base_model": source.name if source.folder and not Path(source.name).expanduser().is_dir() else None,
        "license": licence,
        "pipeline_tag": pipeline,
        "tags": ["onnx", "slimline"],
        "slimline": record,
    }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return environment.get_template("card.md").render(
        front_matter={key: json.dumps(value) for key, value in front_matter.items() if value},
        name=source.name,
        licence=licence,
        student=next((model["student"] for model in parts if "student" in model), None),
        description=describe_best(report),
        report=report,
        head_kind=head_kind if head_kind in HEAD_KINDS and source.tokenizer else None,
        task=pipeline,
        serving=serving,
        example='{"text": "One text.", "text_pair": "The other."}' if task.settings.get("pair") else example,
    )


def licence_of(source: Source) -> str | None:
    """Return the licence that a model's own card states, if it has one."""
    from huggingface_hub import hf_hub_download, metadata_load

    if source.folder is None:
        return None
    card, commit = source.folder / "README.md", not source.adapter and getattr(source.location, "commit", None)
    with downloading(), suppress(Exception):  # no card, no network, or no YAML
        if commit and not card.is_file():
            card = Path(hf_hub_download(source.name, card.name, revision=commit))
        return str((metadata_load(card) or {})["license"])
    return None
