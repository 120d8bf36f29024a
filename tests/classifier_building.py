"""Building the sequence classification task for a model that is only its labels."""

from pathlib import Path
from types import SimpleNamespace

from slimline.tasks.sequence_classification import compress_seq_cls as script
from tokenizers import Tokenizer, models

SENTIMENT = ("NEGATIVE", "POSITIVE")
MULTI = "multi_label_classification"
TEXTS = ["a lovely little film", "dull from start to end", "what a fine cast", "I left at half time"]


def build(labels=SENTIMENT, model_type=None, script=script, **options):
    """Return the task for a model with these labels or, without any, for one that has no head."""
    source = SimpleNamespace(
        name="model",
        tokenizer=Tokenizer(models.WordLevel({"?": 0}, unk_token="?")),
        head_kind="SequenceClassification" if labels else None,
        labels=labels,
        problem_type=model_type,
        config={"problem_type": model_type},
        default_length=128,
        truncation_side="right",
    )
    options = {name: str(value) if isinstance(value, Path) else value for name, value in options.items()}
    return script.build_task(script.OPTIONS(output_dir="out", **options), source)


def saved(folder, text, name="data.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def on(path, *arguments, **options):
    return build(*arguments, train_file=path, dev_file=path, **options)


def labels_of(task):
    return [row["label"] for row in task.splits.dev.rows]


def labelled(folder, labels, name="data.csv"):
    return saved(folder, "text,label\n" + "".join(f"some words,{label}\n" for label in labels), name)
