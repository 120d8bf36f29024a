"""The options of a run, checked when they are made and never changed afterwards."""

from __future__ import annotations

import difflib
import itertools
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any

from compression_core.errors import InputError

STAGES = ("auto", "prune", "dynabert", "ptq", "qat", "embeddings")
ALGORITHMS = ("abs_max", "min_max", "avg", "mse", "emd", "hist", "KL")
DYNAMIC = "dynamic"  # the PTQ candidate whose activation scales are dynamic
CLASSIC_STRATEGY = "dynabert+ptq"  # PaddleNLP's default
SCHEDULES = ("linear", "cosine", "constant", "constant_with_warmup", "polynomial")
FLOPS = 140e9  # of two slow cores. It is not measured, so that a command takes the same rows on any machine


def option(
    default: Any,
    text: str,
    *,
    choices: Sequence[Any] = (),
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
) -> Any:
    """Declare an option with its help text and the values that it, or each of its entries, may take."""
    limits = {"at least": least, "above": above, "at most": most, "below": below}
    bounds = {words: bound for words, bound in limits.items() if bound is not None}
    return field(default=default, metadata={"help": text, "choices": tuple(choices), "bounds": bounds})


@dataclass(frozen=True)
class Options:
    """The options that every task takes. A task with more of its own subclasses this."""

    model_name_or_path: str = option("", "a Hugging Face or PaddleNLP name, or a checkpoint folder")
    model_revision: str | None = option(None, "the model's branch, tag or commit on the Hugging Face hub")
    model_subfolder: str | None = option(None, "the folder inside the model's that holds its files")
    output_dir: str = option("", "where best/, report.json and each stage's files go")
    overwrite_output_dir: bool = option(False, "remove what another run wrote to output_dir")
    dry_run: bool = option(False, "read the data and the model's config, write plan.json and stop")
    do_train: bool = option(False, "fine-tune on the labels first")
    do_eval: bool = option(False, "score the model; by itself, do nothing else")
    do_export: bool = option(False, "write the float model, ready to serve, to export_model_dir")
    do_compress: bool = option(False, "compress; the default with any compression option, or with no --do_ option")
    export_model_dir: str = option("./best_models", "where --do_export writes")

    train_file: str | tuple[str, ...] | None = option(None, "training examples: one or more files, or glob patterns")
    dev_file: str | tuple[str, ...] | None = option(
        None, "examples to score on; without it, a split of the training file"
    )
    test_file: str | tuple[str, ...] | None = option(None, "examples scored once, for the original and best/")
    dataset: str | None = option(None, "a hub name or folder, then optionally a subset: 'glue sst2'")
    text_columns: tuple[str, ...] = option((), "the text column or two, by name or number from 1")
    label_column: str | None = option(None, "the label column, by name or number from 1")
    max_train_samples: int | None = option(None, "train on a seeded random sample", least=1)
    max_eval_samples: int | None = option(None, "score on a seeded random sample", least=1)
    # A run fills this in once it has opened the model, so a task always sees a number.
    max_seq_length: int = option(None, "the most tokens in one sequence; unset, the model's own limit", least=4)
    do_lower_case: bool = option(False, "lower-case the text, whatever the tokenizer does")
    config: str | None = option(None, "a config.json to use in place of the model's own")

    strategy: str = option("auto", f"stages, joined by + or spaces: {', '.join(STAGES)}")
    metric: str | None = option(None, "the score that candidates are judged by; the task has a default")
    max_metric_drop: float = option(1.0, "points of score (0 to 100) that may be lost", least=0, most=100)
    max_class_drop: float = option(
        0.2, "the share of any one class's F1 that may be lost; 1 turns the check off", least=0, most=1
    )
    time_budget: str = option("30m", "wall time for the whole of an auto run, as in 90s, 30m or 2h")
    target_speedup: float | None = option(None, "for auto: the best score at this speed, in place of a floor", least=1)
    student: str | None = option(None, "for auto: a small pretrained encoder to distil into, or none to download none")
    plan: str | None = option(None, "for auto: the auto/plan.json of an earlier run, to follow in place of the clock")
    serve_batch_size: int = option(32, "the batch size at which candidates are timed, and that auto aims at", least=1)
    threads: int | None = option(None, "threads for training and timing; all usable cores if unset", least=1)
    input_dtype: str = option("int64", "type of an exported model's inputs", choices=("int32", "int64"))

    portable: bool = option(False, "write graphs of standard ONNX operators only, for runtimes such as OpenVINO")
    prune_embeddings: bool = option(False, "first cut the vocabulary to the training text, and the position embeddings")
    max_vocab_size: int = option(8000, "the most tokens that --prune_embeddings keeps", least=1)

    keep_flops: float = option(0.5, "the share of the encoder's FLOPs that prune keeps", above=0, most=1)
    width_mult_list: tuple[str, ...] = option(("3/4",), "shares of heads and FFN neurons to keep, in (0, 1]")

    algo_list: tuple[str, ...] = option(("mse", "KL"), "how activation thresholds are chosen", choices=ALGORITHMS)
    batch_size_list: tuple[int, ...] = option((4, 8, 16), "calibration batch sizes", least=1)
    batch_num_list: tuple[int, ...] = option((1,), "calibration batch counts; 0 is all the data", least=0)
    weight_quantize_type: str = option(
        "channel_wise_abs_max",
        "a weight scale per output channel, or one per tensor",
        choices=("channel_wise_abs_max", "abs_max"),
    )
    max_logit_error: float | None = option(
        None,
        "relative error of the logits past which matmuls fall back to float; follows max_metric_drop",
        above=0,
    )
    activation_quantize_type: str | None = option(
        None,
        "abs_max makes activation scales dynamic; unset, ptq takes range_abs_max and qat the moving average",
        choices=("range_abs_max", "moving_average_abs_max", "abs_max"),
    )
    round_type: str = option("round", "how ptq rounds weights", choices=("round", "adaround"))
    bias_correction: bool = option(False, "in ptq, restore each channel's spread and mean after rounding")
    smooth_outliers: bool = option(True, "before rounding, move the outliers of each norm's output into the weights")
    input_infer_model_path: str | None = option(None, "the file prefix of an exported float model to quantise")
    onnx_format: bool = option(True, "the layout of a quantised Paddle graph; an .onnx file is written either way")
    use_pact: bool = option(True, "in qat, learn a clipping bound for each activation and weight")
    moving_rate: float = option(0.9, "the decay of qat's moving average", least=0, below=1)
    embedding_quantize_type: str | None = option(
        None,
        "a scale for each row of an embedding matrix, or a logarithmic codebook; unset, auto gives rare rows 4 bits",
        choices=("per_row", "log"),
    )

    device: str | None = option(None, "where training runs; unset, a GPU if there is one", choices=("cpu", "gpu"))
    fp16: bool = option(False, "on a GPU, train in mixed precision with float16")
    bf16: bool = option(False, "on a GPU, train in mixed precision with bfloat16")
    seed: int = option(42, "seeds samples, data order and dropout", least=0, below=2**32)
    per_device_train_batch_size: int = option(8, "examples in a training batch", least=1)
    gradient_accumulation_steps: int = option(1, "batches in a training step, for each process", least=1)
    per_device_eval_batch_size: int = option(8, "batch size of the dev evaluations during training", least=1)
    dataloader_drop_last: bool = option(False, "leave out the short last batch of each epoch")
    num_train_epochs: float = option(1.0, "passes over the training data; may be fractional", above=0)
    max_steps: int = option(-1, "training steps; when positive, it wins over the epochs", least=-1)
    logging_steps: int = option(100, "steps between log lines", least=1)
    save_steps: int = option(100, "steps between dev evaluations; the best weights are kept", least=1)
    optim: str = option("adamw", "the optimiser", choices=("adamw",))
    learning_rate: float = option(5e-5, "the peak learning rate", above=0)
    weight_decay: float = option(0.0, "AdamW's decay; biases and norms have none", least=0)
    adam_beta1: float = option(0.9, "decay of AdamW's first moment", least=0, below=1)
    adam_beta2: float = option(0.999, "decay of AdamW's second moment", least=0, below=1)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon", above=0)
    max_grad_norm: float = option(1.0, "clip gradients to this global norm; 0 turns it off", least=0)
    lr_scheduler_type: str = option("linear", "how the learning rate falls", choices=SCHEDULES)
    warmup_ratio: float = option(0.1, "share of the steps spent warming up", least=0, most=1)
    warmup_steps: int = option(0, "warm-up steps; when positive, it wins over the ratio", least=0)
    num_cycles: float = option(0.5, "waves of the cosine schedule", above=0)
    lr_end: float = option(1e-7, "final learning rate of the polynomial schedule", least=0)
    power: float = option(1.0, "power of the polynomial schedule", above=0)

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            for entry in value if isinstance(value, tuple) else (value,):
                if entry is not None:
                    _check_entry(declared.name, entry, declared.metadata)
        _ = self.stages
        parse_widths(self.width_mult_list)
        parse_duration(self.time_budget)
        if self.target_speedup is not None and self.max_metric_drop != Options.max_metric_drop:
            raise InputError("--target_speedup takes the place of --max_metric_drop; leave one out")
        if not self.output_dir:
            raise InputError("--output_dir is required: name a folder for the results")
        if self.lr_scheduler_type == "polynomial" and self.lr_end >= self.learning_rate:
            raise InputError(f"--lr_end is {self.lr_end}; it must be below --learning_rate")
        if self.fp16 and self.bf16:
            raise InputError("--fp16 and --bf16 are two kinds of mixed precision; give one of them")
        if self.half_precision and self.device == "cpu":
            raise InputError(f"--{self.half_precision} needs a GPU; leave it out, or give --device gpu")
        if self.input_infer_model_path:
            self._check_exported_model()

    def _check_exported_model(self) -> None:
        if training := [stage for stage in self.stages if stage not in ("ptq", "embeddings")]:
            raise InputError(
                f"--input_infer_model_path gives a graph, which {' and '.join(training)} cannot train or prune; "
                "use --strategy ptq, with or without embeddings"
            )
        for name in ("do_train", "do_export", "prune_embeddings"):
            if getattr(self, name):
                raise InputError(f"--{name} needs the model's source, not --input_infer_model_path; leave one out")

    @property
    def changed(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    @property
    def data_names(self) -> dict[str, tuple[str, ...]]:
        """The files and patterns that are given, by option."""
        given = {option: getattr(self, option) for option in ("train_file", "dev_file", "test_file")}
        return {option: names if isinstance(names, tuple) else (names,) for option, names in given.items() if names}

    def default_length(self, models_own: int) -> int:
        """Return `max_seq_length` where it is not given. A task with windows may want less than the model's own."""
        return models_own

    @property
    def trains(self) -> bool:
        """Whether a stage of the strategy trains for a number of steps."""
        return self.compresses and bool({"dynabert", "qat"} & {*self.stages})

    @property
    def half_precision(self) -> str | None:
        return "fp16" if self.fp16 else "bf16" if self.bf16 else None

    @property
    def reads_training_text(self) -> bool:
        return self.compresses and bool({*self.stages} - {"embeddings"})

    @property
    def speed_target(self) -> float | None:
        """The speed-up that takes the place of the floor. Only `auto` aims at one."""
        return self.target_speedup if "auto" in self.stages else None

    @property
    def budget_seconds(self) -> float:
        return parse_duration(self.time_budget)

    def tokens_within(self, share: float, weights: int) -> float:
        """Return how many tokens a float encoder with so many weights reads in that share of the time budget."""
        return share * self.budget_seconds * FLOPS / (2 * max(weights, 1))

    @property
    def prune_folder(self) -> str:
        return f"keep_flops_{self.keep_flops:g}"

    @property
    def stages(self) -> tuple[str, ...]:
        """The strategy's stages, in the order in which they run."""
        return parse_strategy(self.strategy)

    @property
    def widths(self) -> tuple[Fraction, ...]:
        """The distinct widths, widest first."""
        return parse_widths(self.width_mult_list)

    @property
    def grid(self) -> dict[str, tuple[str, int, int]]:
        """The algorithm, batch size and batch count of each PTQ candidate, by the name of its folder."""
        cells = itertools.product(self.algo_list, self.batch_size_list, self.batch_num_list)
        return {f"{algorithm}{size}_{count}": (algorithm, size, count) for algorithm, size, count in cells}

    @property
    def compresses(self) -> bool:
        return self.do_compress or not (self.do_train or self.do_eval or self.do_export)

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cores()


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return ` (did you mean X?)` where `word` looks like a slip for a known one, and otherwise nothing."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.75)
    return f" (did you mean {by_lower_case[close[0]]}?)" if close else ""


def parse_strategy(strategy: str) -> tuple[str, ...]:
    """Return the stages that `strategy` names, in the order in which they run."""
    words = strategy.replace("+", " ").split()
    remedy = f"join any of {', '.join(STAGES)} with + or spaces"
    if not words:
        raise InputError(f"--strategy is empty; {remedy}")
    for word in words:
        if word not in STAGES:
            raise InputError(f"--strategy has the unknown stage {word!r}{suggestion(word, STAGES)}; {remedy}")
    if "auto" in words and len({*words}) > 1:
        raise InputError("--strategy auto chooses the stages itself; give it alone")
    return tuple(stage for stage in STAGES if stage in words)


def parse_duration(text: str) -> float:
    """Return the seconds in a time such as 90s, 1.5m or 1h30m."""
    part = r"(\d{1,9}(?:\.\d{1,9})?) ?([smh]) ?"
    parts = re.findall(part, text.lower()) if re.fullmatch(f"({part})+", text.lower()) else []
    if not (seconds := sum(float(number) * {"s": 1, "m": 60, "h": 3600}[unit] for number, unit in parts)):
        raise InputError(f"--time_budget is {text!r}; give a time above 0 with its unit, as in 90s, 30m or 2h")
    return seconds


def parse_widths(texts: Sequence[str]) -> tuple[Fraction, ...]:
    """Return the distinct widths as exact fractions, widest first."""
    by_folder: dict[str, Fraction] = {}
    for text in texts:
        well_formed = re.fullmatch(r"\d{1,9}/0*[1-9]\d{0,8}|\d{0,9}\.?\d{1,20}|1\.", str(text))
        width = Fraction(str(text)) if well_formed else Fraction(0)
        if not 0 < width <= 1:
            raise InputError(
                f"--width_mult_list has the width {text!r}; a width is a fraction or a decimal "
                "above 0 and at most 1, such as 3/4 or 0.75"
            )
        other = by_folder.setdefault(width_folder(width), width)
        if other != width:
            raise InputError(
                f"--width_mult_list has {other} and {text}, which would both be saved in "
                f"{width_folder(width)}; keep one of them"
            )
    return tuple(sorted(by_folder.values(), reverse=True))


def width_folder(width: Fraction) -> str:
    """Return the folder that holds a width's files."""
    return f"width_mult_{round(float(width), 2)}"


def _check_entry(name: str, value: Any, declared: Any) -> None:
    choices = declared.get("choices")
    if choices and value not in choices:
        names = [str(choice) for choice in choices]
        raise InputError(f"--{name} has {value!r}{suggestion(str(value), names)}; choose from {', '.join(names)}")
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"--{name} is {value}; it must be a finite number")
    for words, bound in declared.get("bounds", {}).items():
        holds = {"at least": value >= bound, "above": value > bound, "at most": value <= bound}
        if not holds.get(words, value < bound):
            raise InputError(f"--{name} is {value}; it must be {words} {bound}")
