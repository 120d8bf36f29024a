"""The three built-in tasks on rows that are already tokenised, scored by the task folders' own evaluators."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models

from compression_core.batches import length
from compression_core.data.chunks import OUTSIDE, TagSet, standard_tags
from compression_core.errors import InputError
from compression_core.models.model import Model
from compression_core.options import Options
from compression_core.task import IGNORED, Feature, Row
from compression_core.terminal import say, warn
from slimline.tasks.question_answering import answers, compress_qa
from slimline.tasks.question_answering import evaluator as answering
from slimline.tasks.sequence_classification import compress_seq_cls
from slimline.tasks.sequence_classification import evaluator as classifying
from slimline.tasks.token_classification import compress_token_cls
from slimline.tasks.token_classification import evaluator as tagging


@dataclass(frozen=True)
class BuiltInTask:
    """A built-in task. Its functions take the trainer, its model and the dev features with their labels."""

    folder: str
    options: type[Options]
    evaluator: Any
    settings: Callable[[Any, Model, Sequence[Feature], Any], dict[str, Any]]  # the last argument is the options
    rows: Callable[[Any, Model, Sequence[Feature]], list[Row]]  # each with its `features`

    def make_evaluator(self, settings: dict[str, Any]) -> Any:
        """Return the task's evaluator for decoding and scoring, neither of which uses its tokenizer."""
        return self.evaluator(settings, Tokenizer(models.WordLevel({"?": 0}, unk_token="?")))


def ignored_label(trainer: Any) -> int | None:
    """Return the label that marks a position to be left out, if the trainer names one."""
    holders = (trainer.train_dataset, "ignore_label"), (trainer.criterion, "ignore_index")
    return next((getattr(holder, name) for holder, name in holders if hasattr(holder, name)), None)


def _is_sigmoid(model: Model) -> bool:
    """Tell whether a classifier has two classes and one output."""
    return model.head.problem_type == "multi_label_classification" and len(model.head.labels) == 1


def _classifier_settings(trainer: Any, model: Model, features: Sequence[Feature], options: Any) -> dict[str, Any]:
    pair = any(features[0].inputs.get("token_type_ids", ()))
    if (tokenizer := model.source.tokenizer) is not None and (markers := tokenizer.encode("").ids):
        pair = pair or list(features[0].inputs["input_ids"]).count(markers[-1]) > 1
    return {
        "problem_type": "single_label_classification" if _is_sigmoid(model) else model.head.problem_type,
        "pair": pair,
        "truncation_side": model.source.truncation_side,
        "multi_label_threshold": options.multi_label_threshold,
    }


def _classifier_rows(trainer: Any, model: Model, features: Sequence[Feature]) -> list[Row]:
    if model.head.problem_type == "regression" and len(model.head.labels) > 1:
        raise InputError("there is no built-in score for a regression with several values; pass custom_evaluate")

    def label(values: np.ndarray) -> Any:
        if model.head.problem_type == "multi_label_classification" and not _is_sigmoid(model):
            return np.flatnonzero(values > 0.5).tolist()
        if values.size != 1:
            raise InputError(f"a label of eval_dataset is {values.tolist()}; give one number, or pass custom_evaluate")
        return values.item() if model.head.problem_type == "regression" else int(_known(values, model).item())

    if not features[0].targets:
        return [{"features": [feature]} for feature in features]
    pairs = [(feature, next(iter(feature.targets.values()))) for feature in features]
    if model.head.problem_type != "regression":
        pairs = [(feature, values) for feature, values in pairs if not np.isin(values, (-1, IGNORED)).all()]
    if not pairs:
        return [{"features": [feature]} for feature in features]
    if left_out := len(features) - len(pairs):
        say(f"eval_dataset: {left_out:,} of {len(features):,} rows have no label, and are not scored.")
    return [{"features": [feature], "label": label(values)} for feature, values in pairs]


def _tagger_settings(trainer: Any, model: Model, features: Sequence[Feature], options: Any) -> dict[str, Any]:
    if model.head.labels[0] == "LABEL_0":
        warn("the tags have no names, so each token counts as a chunk; set the data set's label_list")
    scheme = TagSet(model.head.labels, options.tag_scheme).scheme
    return {"problem_type": "token_classification", "tag_scheme": scheme, "word_unit": "word", "whole_texts": True}


def _tagger_rows(trainer: Any, model: Model, features: Sequence[Feature]) -> list[Row]:
    """Each position with a label stands for a word, one character long."""
    standard, ignored = standard_tags(model.head.labels), ignored_label(trainer)
    tags = [standard.get(label, OUTSIDE) for label in model.head.labels]
    rows: list[Row] = []
    for feature in features:
        positions, gold = np.arange(length(feature)), {}
        for labels in feature.targets.values():
            positions = np.flatnonzero((labels >= 0) & (labels != ignored))
            gold = {"tags": [tags[index] for index in _known(labels[positions], model)]}
        words = {"text": "x" * length(feature), "starts": positions.tolist(), "ends": (positions + 1).tolist()}
        rows.append({"features": [replace(feature, notes=positions, read=positions.tolist())], **words, **gold})
    return rows


def _known(labels: np.ndarray, model: Model) -> np.ndarray:
    count = len(model.head.labels) + _is_sigmoid(model)
    if (strays := labels[(labels < 0) | (labels >= count)]).size:
        raise InputError(f"eval_dataset has the label {strays[0]}, but the model's are 0 to {count - 1}; correct it")
    return labels


def _examples(trainer: Any) -> list[Row]:
    examples = getattr(trainer, "eval_examples", None)
    return [] if examples is None else [examples[index] for index in range(len(examples))]


def _golds(example: Row) -> list[str]:
    return [gold.text for gold in answers.parse_answers(example.get("answers"))]


def _qa_settings(trainer: Any, model: Model, features: Sequence[Feature], options: Any) -> dict[str, Any]:
    examples = _examples(trainer)
    text = " ".join(example.get("question") or example.get("context", "") for example in examples)
    chinese = len(re.findall("[\u4e00-\u9fa5]", text)) > len(re.findall("[A-Za-z]+", text))
    unanswerable = any("answers" in example and not _golds(example) for example in examples)
    decoding = ("doc_stride", "max_query_length", "n_best_size", "max_answer_length", "null_score_diff_threshold")
    return {
        "problem_type": "question_answering",
        **{name: getattr(options, name) for name in decoding},
        "allow_no_answer": unanswerable if options.allow_no_answer is None else options.allow_no_answer,
        "language": options.language or ("zh" if chinese else "en"),
    }


def _qa_rows(trainer: Any, model: Model, features: Sequence[Feature]) -> list[Row]:
    examples, dataset = _examples(trainer), trainer.eval_dataset
    if not examples or "context" not in examples[0] or not {"example_id", "offset_mapping"} <= set(dataset[0]):
        raise InputError(
            "scoring answers needs the trainer's eval_examples (id, context, answers), and example_id and "
            "offset_mapping in each row of eval_dataset; add them, or pass custom_evaluate"
        )
    windows = defaultdict(list)
    for index, feature in enumerate(features):
        row = dataset[index]
        windows[row["example_id"]].append(replace(feature, notes=_passage(row["offset_mapping"][: length(feature)])))
    by_id = {example.get("id", index): example for index, example in enumerate(examples)}
    if strays := [key for key in windows if key not in by_id]:
        raise InputError(f"eval_dataset has the example_id {strays[0]!r}, which no row of eval_examples has as its id")
    if left_out := len(by_id) - len(windows):
        warn(f"{left_out:,} of eval_examples have no row in eval_dataset, and are not scored")
    return [
        {"features": own, "context": by_id[key]["context"]}
        | ({"answers": _golds(by_id[key])} if "answers" in by_id[key] else {})
        for key, own in windows.items()
    ]


def _passage(offsets: Sequence[Any]) -> Any:
    """Return the last run of tokens that stand for text, since others have the offset None or (0, 0)."""
    textual = np.array([index for index, offset in enumerate(offsets) if offset is not None and offset[1] > 0], int)
    run = np.split(textual, np.flatnonzero(np.diff(textual) > 1) + 1)[-1]
    return answering.Passage(int(run[0]) if len(run) else 0, np.array([offsets[i] for i in run], int).reshape(-1, 2))


BUILT_IN = {
    "SequenceClassification": BuiltInTask(
        "sequence_classification",
        compress_seq_cls.OPTIONS,
        classifying.Evaluator,
        _classifier_settings,
        _classifier_rows,
    ),
    "TokenClassification": BuiltInTask(
        "token_classification", compress_token_cls.OPTIONS, tagging.Evaluator, _tagger_settings, _tagger_rows
    ),
    "QuestionAnswering": BuiltInTask(
        "question_answering", compress_qa.OPTIONS, answering.Evaluator, _qa_settings, _qa_rows
    ),
}
