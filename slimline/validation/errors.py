"""What a run refuses before it does any work, or touches the output folder."""

from __future__ import annotations

from pathlib import Path

from compression_core.cascade.options import CascadeOptions
from compression_core.data.files import matching_paths
from compression_core.errors import InputError
from compression_core.models.source import Source
from compression_core.options import Options
from slimline.data.task_data import TaskData
from slimline.graph_ptq.files import graph_files
from slimline.storage.layout import MANIFEST, written_names


def check_data(data: TaskData, fine_tunes: bool) -> None:
    """Check that the splits are enough for what the run will do."""
    options, splits = data.options, data.task.splits
    stages = options.stages if options.compresses else ()
    trains = fine_tunes or options.trains
    if (trains or options.reads_training_text or options.prune_embeddings) and not len(splits.train):
        raise InputError("this run needs training text; give --train_file, with or without labels")
    if trains and not data.steps_per_epoch:
        raise InputError(
            f"{splits.train.source} has {len(splits.train)} rows, fewer than one batch, and "
            "--dataloader_drop_last would leave none; lower --per_device_train_batch_size"
        )
    for split in (splits.train, splits.dev) if fine_tunes else ():
        if not split.labelled:
            raise InputError(
                f"{split.source} has no labels, which fine-tuning needs; add them, or name a fine-tuned model"
            )
    if (fine_tunes or ("qat" in stages and splits.train.labelled)) and not data.targets_vary():
        raise InputError(f"{splits.train.source} has a single class or value; training needs examples of at least two")


def check_teacher(source: Source, options: Options) -> None:
    """Check that a model which the run is to distil from treats every token alike."""
    config = source.encoder_config
    if (config.gates or config.forks) and options.compresses and {"auto", "dynabert"} & {*options.stages}:
        raise InputError(
            f"{source.name} has {'token pruning' if config.gates else 'routed FFNs'}, so it cannot be the teacher in "
            "auto or dynabert; start from the model that it was made from, or use prune, ptq or qat"
        )


def check_exported_graph(options: Options) -> None:
    """Check that the files of a graph that the run is to quantise exist, and are safe from the run."""
    if not options.input_infer_model_path:
        return
    prefix, output = Path(options.input_infer_model_path).expanduser(), Path(options.output_dir).resolve()
    replaced = [output] if (output / MANIFEST).exists() else [output / name for name in written_names(options, False)]
    if any(file.resolve().is_relative_to(path) for file in graph_files(prefix) for path in replaced):
        raise InputError(f"this run would replace the exported model {prefix}; choose another --output_dir")


def check_paths(options: Options) -> None:
    """Check that the data files exist, and that the run would not write over the model."""
    if not options.model_name_or_path:
        raise InputError("--model_name_or_path is required: name a model or a checkpoint folder")
    for option, names in options.data_names.items():
        for name in names:
            if not matching_paths(name):
                raise InputError(f"{name}: no such file; check --{option}")
    stages = options.stage_names if isinstance(options, CascadeOptions) else ()
    for model in (*(stages or [options.model_name_or_path]), *filter(None, [options.student])):
        _check_source_is_safe(Path(model).expanduser().resolve(), options)


def _check_source_is_safe(source: Path, options: Options) -> None:
    output, export = Path(options.output_dir).resolve(), Path(options.export_model_dir).resolve()
    for name, target in (("output_dir", output), ("export_model_dir", export if options.do_export else output)):
        if source.is_dir() and target.is_relative_to(source):
            raise InputError(f"--{name} lies in the model's folder {source}, which is never written to; choose another")
    replaced = [output / name for name in written_names(options, fine_tunes=True)]
    replaced += [folder for folder in (output, export if options.do_export else output) if (folder / MANIFEST).exists()]
    if source.is_dir() and any(source.is_relative_to(path) for path in replaced):
        raise InputError(f"this run would replace the model's folder {source}; choose another --output_dir")
    if options.do_export and export in (output, output / "best"):
        raise InputError("--export_model_dir must be a folder of its own, not --output_dir or its best/")


def check_framework(options: Options) -> None:
    """Check that Paddle can be imported, and has the device that the options ask for."""
    try:
        import paddle  # noqa: F401
    except ImportError as error:
        remedy = (
            "install libgomp (libgomp1 on Debian and Ubuntu)" if "gomp" in str(error) else "install requirements.txt"
        )
        raise InputError(f"Paddle cannot be imported ({error}); {remedy}") from None
    from slimline.framework import training_device

    training_device(options)
