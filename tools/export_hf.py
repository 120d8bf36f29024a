"""Write a pruned or distilled model as a transformers checkpoint, in float, that loads with no remote code."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from compression_core.errors import CheckError, InputError
from compression_core.options import usable_cores
from compression_core.terminal import say
from slimline.arguments import Parser
from slimline.cli import exit_status, quietly_with_paddle

FILES = "model.safetensors", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"
_PROBES: list[str | tuple[str, str]] = [
    "A few plain words.",
    ("Who wrote the second of these two texts?", "Nobody knows, in 2024."),
]


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = Parser(description=__doc__)
    parser.add_argument("model", type=Path, help="a run's folder or its best/, or a checkpoint folder")
    parser.add_argument("--output_dir", type=Path, required=True, help="where to write it")
    parser.add_argument("--overwrite_output_dir", action="store_true", help="replace an earlier export there")
    parser.add_argument(
        "--pruned_heads", action="store_true",
        help="leave pruned heads out, which is smaller and faster but loads only in transformers 4",
    )  # fmt: skip
    return parser.parse_args(argv)


def find_checkpoint(folder: Path) -> Path:
    """Return the folder itself or, for a run, the checkpoint that its selected model was quantised from."""
    from slimline.export.stock_model import REMEDY
    from slimline.storage.formats import read_versioned
    from slimline.storage.layout import BEST, CUT_FOLDER, REPORT, UNCUT_FOLDER

    run = folder.resolve().parent if folder.resolve().name == BEST else folder
    if not (run / REPORT).is_file():
        if not folder.is_dir() or (folder / "model.onnx").is_file() > (folder / "model_state.pdparams").is_file():
            raise InputError(f"{folder} holds no float weights; name the folder of its run, or a checkpoint's")
        return folder
    report = read_versioned(run / REPORT)
    best = report["best"] or report["original"]
    if stages := best.get("stages"):
        folders = ", ".join(str(run / Path(name).parent) for name in stages)
        raise InputError(
            f"{run / BEST} is a cascade, so it fits no stock architecture; {REMEDY}. Its stages are in {folders}"
        )
    path = Path(best["path"])
    for place in () if path.is_relative_to(UNCUT_FOLDER) else (*path.parents, Path(CUT_FOLDER)):
        if (run / place / "model_state.pdparams").is_file():
            return run / place
    raise InputError(f"{run / BEST} is not pruned, so in float it is the original; for a smaller one, {REMEDY}")


def check_logits(checkpoint: Path, folder: Path) -> None:
    """Read the export as any other model of transformers is read, and compare it with the checkpoint."""
    import numpy as np

    from compression_core.batches import text_batches
    from compression_core.models.loading import load_model
    from compression_core.models.source import open_source

    ours, theirs = (load_model(open_source(str(place))) for place in (checkpoint, folder))
    for batch in text_batches(ours, _PROBES, 1):
        for found, wanted in zip(theirs(batch.inputs), ours(batch.inputs), strict=True):
            if not np.allclose(found, wanted, rtol=1e-3, atol=1e-3):
                raise CheckError(f"the export of {checkpoint} gives other logits, so it was not written")


def export_hf(arguments: Namespace) -> None:
    from compression_core.models.source import open_source
    from slimline.export.stock_model import check_fit, write_stock_model
    from slimline.storage.output_folder import OutputFolder

    checkpoint, output = find_checkpoint(arguments.model), arguments.output_dir
    check_fit(source := open_source(str(checkpoint)))
    if output.resolve() == checkpoint.resolve() or (output / "report.json").exists():
        raise InputError(f"{output} holds a run or the model itself; choose another --output_dir")
    folder = OutputFolder(output, "export-hf", FILES, arguments.overwrite_output_dir)
    if folder.files and not arguments.overwrite_output_dir:
        raise InputError(
            f"{output} already holds an export; choose another --output_dir, or pass --overwrite_output_dir"
        )
    with quietly_with_paddle(usable_cores()), folder.claimed(), folder.writing(durably=True) as staged:
        write_stock_model(staged, source, pruned_heads=False)
        if source.head_kind:
            check_logits(checkpoint, staged)
        if arguments.pruned_heads:
            write_stock_model(staged, source, pruned_heads=True)
    size = (output / FILES[0]).stat().st_size
    say(f"wrote {checkpoint} to {output}, in {size / 1e6:,.1f} MB; its logits are those of that float checkpoint")


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: export_hf(parse(argv)))


if __name__ == "__main__":
    sys.exit(main())
