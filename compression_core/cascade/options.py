"""The options of the cascade command."""

from __future__ import annotations

from dataclasses import dataclass

from compression_core.errors import InputError
from compression_core.options import Options, option, parse_strategy

MODES = ("cascade", "small", "big")


@dataclass(frozen=True)
class CascadeOptions(Options):
    """With named stages, `model_name_or_path` becomes the last of them, which is the run's original."""

    strategy: str = option("", "for named stages: ptq, embeddings or both; unset, they stay float")
    cascade_model_name_or_path: str | None = option(None, "the stages, smallest first, as in 'small;big'")
    cascade_model_layers: str | None = option(None, "how many of its first layers each stage keeps, as in '2;12'")
    confidence_threshold: float | None = option(
        None, "a row leaves at the first stage whose confidence is above this; follows max_metric_drop", least=0, most=1
    )
    infer_mode: str = option("cascade", "which stages best/ runs", choices=MODES)
    require_exit_distribution: bool = option(True, "give the graph a second output: the stage at which each row left")
    dar_weight: float = option(0.0, "the weight of the difficulty-aware regulariser; the paper has 0.5", least=0)
    confidence_margin: float = option(0.3, "how much more confident an easy row should be", least=0, most=1)
    difficulty_column: str | None = option(None, "the training file's column of easy and hard, if not 'difficulty'")
    difficulty_folds: int = option(3, "without that column: the folds by which difficulty is derived", least=2)
    difficulty_runs: int = option(2, "how often each fold is trained; an easy row is right every time", least=1)

    def __post_init__(self) -> None:
        if self.stage_names:
            self._check_named_stages()
            object.__setattr__(self, "model_name_or_path", self.stage_names[-1])
        elif self.cascade_model_layers is not None:
            raise InputError("--cascade_model_layers cuts named stages; give --cascade_model_name_or_path as well")
        elif not self.model_name_or_path:
            raise InputError(
                "give --model_name_or_path, a classifier to make the stages from, "
                "or --cascade_model_name_or_path 'small;big' to name them"
            )
        elif self.stages != ("auto",):
            raise InputError("the search makes both stages from --model_name_or_path, in INT8; leave out --strategy")
        if self.confidence_threshold is not None and self.infer_mode != "cascade":
            raise InputError(f"--infer_mode {self.infer_mode} runs one stage; leave out --confidence_threshold")
        if self.target_speedup and (self.stage_names or self.fixed_route):
            raise InputError(
                "--target_speedup chooses the stages and the threshold; give it with --model_name_or_path, "
                "and without --confidence_threshold or --infer_mode"
            )
        super().__post_init__()

    def _check_named_stages(self) -> None:
        names, layers = self.stage_names, self.cascade_model_layers
        if len(names) < 2 or not all(names):
            raise InputError(
                f"--cascade_model_name_or_path is {self.cascade_model_name_or_path!r}; name two models or more, "
                "with ; between them and quotes around them all, as in 'small;big'"
            )
        if self.model_name_or_path not in ("", *names):
            raise InputError("--model_name_or_path is not among the named stages, so it has no use; leave it out")
        counts = _parts(layers)
        if layers is not None and (len(counts) != len(names) or not all(c.isdecimal() and int(c) for c in counts)):
            raise InputError(
                f"--cascade_model_layers is {layers!r}; give a number above 0 for each of the {len(names)} stages, "
                "as in '2;12'"
            )
        if others := [stage for stage in self.stages if stage not in ("ptq", "embeddings")]:
            raise InputError(f"named stages cannot go through {others[0]}; use --strategy ptq, embeddings or both")
        of_the_model = ("config", "model_revision", "model_subfolder")
        for name in ("prune_embeddings", "input_infer_model_path", "do_export", *of_the_model):
            if getattr(self, name):
                raise InputError(f"--{name} is for one model, not --cascade_model_name_or_path; leave it out")
        for name in ("algo_list", "batch_size_list", "batch_num_list", "activation_quantize_type"):
            if getattr(self, name) != getattr(Options, name):
                raise InputError(f"a cascade's stages have dynamic INT8 scales; leave out --{name}")

    @property
    def stage_names(self) -> tuple[str, ...]:
        return _parts(self.cascade_model_name_or_path)

    @property
    def stage_layers(self) -> tuple[int | None, ...]:
        return tuple(map(int, _parts(self.cascade_model_layers))) or (None,) * len(self.stage_names)

    @property
    def fixed_route(self) -> bool:
        """Whether the user has said where rows leave, so that the floor has no say in it."""
        return self.confidence_threshold is not None or self.infer_mode != "cascade"

    @property
    def stages(self) -> tuple[str, ...]:
        return parse_strategy(self.strategy or "auto") if self.strategy or not self.stage_names else ()

    @property
    def grid(self) -> dict[str, tuple[str, int, int]]:
        return {}

    @property
    def compresses(self) -> bool:
        return True


def _parts(text: str | None) -> tuple[str, ...]:
    return () if text is None else tuple(part.strip() for part in text.split(";"))
