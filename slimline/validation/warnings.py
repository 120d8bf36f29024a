"""Warnings for the cases in which an option, a score, or the floor under it, means less than it seems to."""

from __future__ import annotations

from compression_core.cascade.options import CascadeOptions
from compression_core.options import Options
from compression_core.terminal import warn
from slimline.data.task_data import TaskData

FEW_ROWS = 100

_READ_BY = {
    ("auto",): "time_budget target_speedup student plan",
    ("prune",): "keep_flops",
    ("dynabert",): "width_mult_list",
    ("ptq",): "algo_list batch_size_list batch_num_list",
    ("ptq", "qat", "auto"): "weight_quantize_type smooth_outliers onnx_format "
    "activation_quantize_type round_type bias_correction max_logit_error",
    ("qat",): "use_pact moving_rate",
    ("embeddings", "auto"): "embedding_quantize_type",
}
_STEPS = "max_steps num_train_epochs warmup_steps save_steps per_device_train_batch_size"
_TRAINING = f"{_STEPS} learning_rate lr_scheduler_type warmup_ratio weight_decay max_grad_norm"


def warn_of_idle_options(options: Options, fine_tunes: bool = False) -> None:
    """Warn of each option that was changed, but that nothing in this run reads."""
    changed = {*options.changed}
    stages = options.stages if options.compresses else ()
    for readers, names in _READ_BY.items():
        for name in () if {*readers} & {*stages} else sorted(changed & {*names.split()}):
            warn(f"--{name} has no effect without {' or '.join(readers)} in --strategy")
    training = "fp16 bf16 gradient_accumulation_steps"
    if options.model_name_or_path:  # a trainer has none, and its own `train` reads the training options too
        training = f"{_TRAINING} {training}"
    if "auto" in stages and not (fine_tunes or options.do_train) and (idle := _flags(changed, _STEPS)):
        warn(f"auto trains by --time_budget, in batches of its own size; only fine-tuning would read {idle}")
    if not (fine_tunes or options.trains or "auto" in stages) and (idle := _flags(changed, training)):
        warn(f"this run trains nothing, so it has no use for {idle}")
    if "max_vocab_size" in changed and not options.prune_embeddings:
        warn("--max_vocab_size has no effect without --prune_embeddings")
    if "qat" in stages and "ptq" not in stages and changed & {"round_type", "bias_correction"}:
        warn("qat rounds by itself: --round_type and --bias_correction reach only the untrained model in dynamic/")
    averaged = options.activation_quantize_type in (None, "moving_average_abs_max")
    if "qat" in stages and "moving_rate" in changed and not averaged:
        warn(f"--moving_rate has no effect with --activation_quantize_type {options.activation_quantize_type}")
    if "ptq" in stages and options.activation_quantize_type == "abs_max":
        warn("--activation_quantize_type abs_max uses dynamic scales, so every cell of the grid is the same model")


def _flags(changed: set[str], names: str) -> str:
    return ", ".join(f"--{name}" for name in names.split() if name in changed)


def warn_of_an_idle_regulariser(options: Options, first_stage_trains: bool) -> None:
    """Warn of options of the difficulty regulariser, if the run does not use it."""
    if not isinstance(options, CascadeOptions) or (first_stage_trains and options.dar_weight):
        return
    names = ["confidence_margin", "difficulty_column", "difficulty_folds", "difficulty_runs"]
    for name in names + ["dar_weight"] * bool(options.dar_weight):
        if getattr(options, name) != getattr(CascadeOptions, name):
            warn(f"--{name} has no effect unless a named first stage is trained, with --dar_weight above 0")


def warn_of_a_doubtful_baseline(data: TaskData, score: float, just_trained: bool) -> None:
    """Warn if the original's dev score, or the dev set itself, is a poor guard of quality."""
    dev, options = data.task.splits.dev, data.options
    chance = data.task.chance(dev).get(data.metric) if data.task.chance and dev.labelled else None
    if chance is not None and chance >= 100:
        warn(f"{dev.source} has one label throughout, so a model that always gives it scores 100; add other examples")
    # A tenth of the way from a trivial guess to a perfect score is about what luck gives on a small dev set.
    elif chance is not None and score <= chance + (100 - chance) / 10:
        cause = (
            "train for longer, or at another --learning_rate"
            if just_trained
            else f"the labels in {dev.source} are probably mismatched with the model's, or else its tokenizer is"
        )
        warn(f"the original's {data.metric} is {score:.2f}, and chance gives {chance:.2f}; {cause}")
    if not options.compresses:
        return
    if 0 <= score <= options.max_metric_drop < 100:
        warn(f"the original scores {score:.2f} on {dev.source}, so any model is within the floor; use other dev data")
    if len(dev) < FEW_ROWS:
        warn(f"{len(dev)} dev rows cannot show a drop of a point or so; give several hundred before relying on best/")
