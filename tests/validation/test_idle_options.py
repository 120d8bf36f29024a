import pytest

from compression_core.errors import InputError
from compression_core.options import Options
from slimline.arguments import parse_options
from slimline.console import collected_warnings
from slimline.validation.warnings import warn_of_idle_options


def parsed(line):
    return parse_options(Options, ["--output_dir", "out", *line.split()])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--strategy ptq --width_mult_list 1/2", "--width_mult_list has no effect without dynabert"),
        ("--no_use_pact", "--use_pact has no effect without qat"),
        ("--strategy dynabert --round_type adaround", "without ptq or qat"),
        ("--strategy qat --bias_correction", "only the untrained model"),
        ("--strategy qat --moving_rate 0.5 --activation_quantize_type range_abs_max", "--moving_rate has no effect"),
        ("--strategy ptq --activation_quantize_type abs_max", "the same model"),
        ("--activation_quantize_type abs_max --time_budget 1m", None),
        ("--model_name_or_path m --strategy ptq --learning_rate 1e-3 --max_steps 5", "--max_steps, --learning_rate"),
        ("--strategy ptq --learning_rate 1e-3", None),  # a trainer's arguments
        ("--model_name_or_path m --strategy auto --warmup_steps 5 --learning_rate 1e-3", "would read --warmup_steps"),
        ("--max_vocab_size 100", "without --prune_embeddings"),
        ("--strategy ptq+qat+embeddings --moving_rate 0.5 --bias_correction --embedding_quantize_type log", None),
    ],
)
def test_an_option_that_nothing_reads_draws_a_warning(line, said):
    with collected_warnings() as warnings:
        warn_of_idle_options(parsed(line))
    assert [said in warning for warning in warnings] == ([True] if said else [])


def test_paddlenlps_defaults_may_be_spelt_out():
    line = "--overwrite_cache --dataloader_num_workers 0 --remove_unused_columns True --gradient_accumulation_steps 1"
    assert parsed(line) == parsed("")


@pytest.mark.parametrize(
    "line", ["--resume_from_checkpoint a", "--dataloader_num_workers 4", "--eval_steps 10", "--label_names y"]
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(line):
    with pytest.raises(InputError, match=f"{line.split()[0]} .* cannot be honoured: .+; leave it out"):
        parsed(line)
