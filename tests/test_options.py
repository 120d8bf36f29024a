import json
from dataclasses import FrozenInstanceError, asdict, fields
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compression_core import InputError, Options
from compression_core.options import parse_widths, width_folder
from slimline.arguments import make_options, parse_options
from slimline.training.schedules import learning_rates


def parse(*words):
    return parse_options(Options, ["--output_dir", "out", *words])


def test_spaces_and_plus_signs_in_any_order_give_one_plan():
    spellings = [["dynabert ptq embeddings"], ["embeddings+ptq+dynabert"], ["ptq", "embeddings", "dynabert"]]
    assert {parse("--strategy", *words).stages for words in spellings} == {("dynabert", "ptq", "embeddings")}


@pytest.mark.parametrize(
    ("line", "strategy"),
    [
        ("", "auto"),
        ("--max_metric_drop 2 --time_budget 5m --do_train --max_steps 9 --round_type adaround", "auto"),
        ("--width_mult_list 3/4", "dynabert+ptq"),
        ("--algo_list mse", "dynabert+ptq"),
        ("--batch_size_list 4", "dynabert+ptq"),
        ("--batch_num_list 1", "dynabert+ptq"),
        ("--keep_flops 0.3", "prune+ptq"),
        ("--keep_flops 0.5 --width_mult_list 1/2", "prune+dynabert+ptq"),
        ("--input_infer_model_path a/model --algo_list mse", "ptq"),
        ("--algo_list mse --strategy qat", "qat"),
    ],
)
def test_the_strategy_is_auto_unless_an_option_of_another_method_is_given(line, strategy):
    assert "+".join(parse(*line.split()).stages) == strategy


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--strategy", "dynabrt"], "'dynabrt' .did you mean dynabert"),
        (["--strategy", "+"], "empty"),
        *((["--width_mult_list", width], "width") for width in ("0", "5/4", "1/0", "abs(1)", "1e-9999999", "nan")),
        (["--width_mult_list", "2/3", "0.67"], "width_mult_0.67"),
        (["--algo_list", "kl"], "did you mean KL"),
        (["--max_steps", "many"], "whole number"),
        (["--learning_rate", "nan"], "finite"),
        (["--batch_size_list", "4", "0"], "at least 1"),
        (["--dry_run", "perhaps"], "true or false"),
        (["--max_step", "3"], "did you mean --max_steps"),
        (["--fp16", "--device", "cpu"], "--fp16 needs a GPU"),
        (["--fp16", "--bf16"], "give one of them"),
    ],
)
def test_bad_options_are_named(words, cause):
    with pytest.raises(InputError, match=cause):
        parse(*words)


def test_the_default_grid():
    assert list(parse().grid) == ["mse4_1", "mse8_1", "mse16_1", "KL4_1", "KL8_1", "KL16_1"]
    assert parse("--algo_list", "None").grid == parse().grid
    assert list(parse("--algo_list", "abs_max", "--batch_size_list", "4", "--batch_num_list", "None").grid) == [
        "abs_max4_0"
    ]


def test_widths_are_exact_and_name_their_folders():
    widths = parse("--width_mult_list", "2/3 0.5", "3/4", "0.75").widths
    assert widths == (Fraction(3, 4), Fraction(2, 3), Fraction(1, 2))
    assert [width_folder(width) for width in widths] == ["width_mult_0.75", "width_mult_0.67", "width_mult_0.5"]


@given(st.text(max_size=12))
def test_any_text_is_a_width_in_range_or_is_refused(text):
    try:
        (width,) = parse_widths([text])
    except InputError:
        return
    assert 0 < width <= 1


@pytest.mark.parametrize(("word", "value"), [("YES", True), ("t", True), ("1", True), ("False", False), ("n", False)])
def test_booleans(word, value):
    assert parse("--dry_run", word).dry_run is value
    assert parse("--dry_run").dry_run is True


@settings(max_examples=300)
@given(
    st.dictionaries(
        st.sampled_from([f"--{declared.name}" for declared in fields(Options)]),
        st.lists(
            st.sampled_from(
                ["0", "1", "-1", "2", "0.5", "3/4", "1e999", "nan", "true", "None", "ptq", "auto", "mse", "5m"]
            )
            | st.text("a1-=/ ")
        ),
        max_size=3,
    )
)
def test_any_command_line_gives_usable_options_or_a_message_that_names_one(given):
    try:
        options = parse_options(Options, ["--output_dir=o", *(w for name in given for w in (name, *given[name]))])
    except InputError as error:
        assert "--" in str(error)
        return
    assert options.stages
    assert min(options.budget_seconds, options.thread_count, *options.widths) > 0
    assert make_options(Options, json.loads(json.dumps(asdict(options), allow_nan=False))).stages == options.stages


def test_the_command_line_overrides_a_json_file(tmp_path):
    stored = tmp_path / "options.json"
    stored.write_text(json.dumps({"output_dir": "a", "seed": 1, "width_mult_list": [0.5], "algo_list": None}))
    options = parse_options(Options, [str(stored), "--seed", "2"])
    assert (options.output_dir, options.seed, options.widths) == ("a", 2, (Fraction(1, 2),))
    with pytest.raises(FrozenInstanceError):
        options.seed = 3


def test_what_asks_for_compression():
    assert parse().compresses
    assert not parse("--do_train", "--do_eval").compresses
    assert parse("--do_train", "--do_compress").compresses
    assert parse("--do_train", "--strategy", "ptq").compresses
    assert parse("--do_train", "--width_mult_list", "1/2").compresses


def rates(steps, *words):
    return [*map(learning_rates(parse("--learning_rate", "1", *words), 195), steps)]


def test_the_linear_schedule():
    assert rates([0, 19, 107]) == [0, 1, 0.5]
    assert rates([2, 4], "--warmup_steps", "4") == [0.5, 1]


def test_the_other_schedules():
    assert rates([0, 107], "--lr_scheduler_type", "constant") == [1, 1]
    assert rates([0, 107], "--lr_scheduler_type", "constant_with_warmup") == [0, 1]
    assert rates([63, 107], "--lr_scheduler_type", "cosine") == pytest.approx([0.853553, 0.5])
    assert rates([107], "--lr_scheduler_type", "cosine", "--num_cycles", "1") == pytest.approx([0])
    polynomial = "--lr_scheduler_type", "polynomial", "--power", "2", "--lr_end", "0.2"
    assert rates([107], *polynomial) == pytest.approx([0.4])
