"""`--prune_embeddings`: cutting the vocabulary before anything else.

The uncut model stays the original, so that the cut's loss counts against the floor.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from compression_core.models.loading import load_model
from compression_core.models.model import Model
from compression_core.models.source import open_source
from compression_core.models.tokenizer import write_tokenizer
from compression_core.models.tokenizer_config import SETTINGS_FILES
from compression_core.terminal import warn
from slimline.candidates.candidate import within
from slimline.candidates.store import CandidateStore
from slimline.data.task_data import TaskData
from slimline.evaluation.drop import DropEstimator
from slimline.evaluation.scorer import Scorer
from slimline.selection.selector import Uncut
from slimline.storage.layout import CUT_FOLDER, UNCUT_FOLDER
from slimline.storage.output_folder import write_files
from slimline.vocabulary.cut import Cut, check_folder
from slimline.vocabulary.effect import describe_effect, show_effect


def cut_vocabulary(store: CandidateStore, cut: Cut) -> tuple[Model, CandidateStore, Uncut | None, dict[str, Any]]:
    """Write the cut model.

    Return it reloaded, a store that tokenises for it, the uncut model if that was trained, and the cut's effect.
    """
    data, path, uncut = store.data, store.folder.path / CUT_FOLDER, None
    with store.stopwatch("vocabulary"):
        check_folder(path)
        with store.folder.writing(CUT_FOLDER, as_a_whole=True) as staged:
            cut.save(staged)
            write_files(staged, {name: held for name, held in data.task.files.items() if name not in SETTINGS_FILES})
    if data.task.head.is_trained_in(cut.source):
        original = load_model(cut.source, data.task.head, data.options.seed)
        store.add_original(store.exporter(original), "uncut", Path(UNCUT_FOLDER))
        with store.folder.writing(UNCUT_FOLDER) as staged:
            write_tokenizer(staged, cut.source.tokenizer)
        uncut = Uncut(store.original, data, store.scorer, cut.source)
        del original
    model, cut_data = open_cut(path, data)
    scorer = Scorer.of(cut_data)
    scorer.follow(store.scorer)
    texts = zip(_dev_ids(store.scorer), _dev_ids(scorer), strict=True)
    show_effect(effect := describe_effect(cut.pieces, cut.kept, texts, data.task.splits.dev.source))
    return model, CandidateStore(store.context, cut_data, scorer), uncut, effect


def open_cut(path: Path, data: TaskData) -> tuple[Model, TaskData]:
    """Return a saved cut model, and the task data that tokenises for it."""
    source, task = open_source(str(path)), data.task
    evaluator = type(task.evaluator)(task.settings, source.tokenizer)  # type: ignore[call-arg]
    signature = replace(data.signature, pad_token_id=source.pad_token_id)
    cut_data = replace(data, task=replace(task, evaluator=evaluator), signature=signature)
    return load_model(source, task.head, data.options.seed), cut_data


def compare_with_uncut(
    store: CandidateStore, uncut: Uncut, effect: dict[str, Any], fine_tuned: bool
) -> tuple[dict[str, Any], Uncut | None]:
    """Return the effect with what the cut float model loses, and the uncut model if it still sets the floor."""
    before, after, options = uncut.original.score, store.original.score, store.options
    if not within(before - options.max_metric_drop, store.original):
        warn(
            f"the cut to {options.max_vocab_size:,} tokens alone loses {before - after:.2f} points, "
            "more than --max_metric_drop allows; raise --max_vocab_size, or give more training text"
        )
    effect = effect | {"score_before": before, "score_after": after, "drop": before - after}
    if fine_tuned and after >= before:  # fine-tuning has made up for the cut, and its result sets the higher floor
        return effect, None
    store.uncut = uncut.original.evaluation
    store.estimator = DropEstimator(uncut.scorer, store.uncut, options.seed)
    store.candidates.append(store.unoptimised(store.original.name))
    return effect, uncut


def _dev_ids(scorer: Scorer) -> list[list[int]]:
    ids: list[list[int]] = [[] for _ in range(scorer.features[-1].example + 1)]
    for feature in scorer.features:
        ids[feature.example] += feature.inputs["input_ids"]
    return ids
