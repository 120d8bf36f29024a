"""`CompressionArguments` and `PdArgumentParser`, as PaddleNLP's users call them."""

import pickle
from dataclasses import dataclass, fields

import pytest
from paddlenlp import trainer as paddlenlp_trainer
from trainers import classifier_trainer

from compression_core import Options
from slimline import CompressionArguments, InputError, PdArgumentParser
from slimline.paddlenlp_compat.arguments import SCRIPT_OPTIONS, read_options


@dataclass
class DataArguments:
    model_name_or_path: str = "mine"
    dataset: str = ""
    max_seq_length: int = 64


def parse(line, *own, parser=PdArgumentParser):
    return parser((*own, CompressionArguments)).parse_args_into_dataclasses(line.split(), look_for_args_file=False)


def test_the_defaults_are_the_scripts_own_but_for_paddlenlps_strategy():
    arguments = CompressionArguments(output_dir="out")
    assert isinstance(arguments, paddlenlp_trainer.TrainingArguments)
    assert read_options(arguments, Options) == Options(output_dir="out", do_compress=True, strategy="dynabert+ptq")
    assert {f.name for f in fields(Options)} - SCRIPT_OPTIONS <= {f.name for f in fields(arguments)}
    assert {f.name for f in fields(paddlenlp_trainer.CompressionArguments)} <= {f.name for f in fields(arguments)}
    assert not arguments.do_compress


@pytest.mark.parametrize("parser", [PdArgumentParser, paddlenlp_trainer.PdArgumentParser])
def test_parsing_beside_the_users_dataclass(parser):
    line = "--output_dir out --max_seq_length 32 --width_mult_list 2/3 0.5 --batch_num_list 2 None --threads 1"
    own, arguments = parse(f"{line} --do_train --lr_scheduler_type cosine", DataArguments, parser=parser)
    options = read_options(arguments, Options)
    assert own.max_seq_length == 32
    assert (options.width_mult_list, options.batch_num_list, options.threads) == (("2/3", "0.5"), (2, 0), 1)
    assert (options.lr_scheduler_type, options.do_train) == ("cosine", False)
    assert "--max_metric_drop" in parser(CompressionArguments).format_help()


def test_a_flag_of_the_users_own_wins_over_one_that_we_added():
    @dataclass
    class Own:
        metric: str = "bleu"

    own, arguments = parse("--output_dir out --metric rouge --max_metric_drop 2", Own)
    assert (own.metric, arguments.metric, arguments.max_metric_drop) == ("rouge", None, 2)
    assert type(pickle.loads(pickle.dumps(arguments))) is CompressionArguments


def test_print_config_resolves_defaults_and_changes_nothing(capsys):
    arguments = CompressionArguments(output_dir="out", algo_list=None)
    before = dict(vars(arguments))
    arguments.print_config()
    arguments.print_config(DataArguments(), "Model")
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("['mse', 'KL']", "paddle version", "Model Configuration", "mine"))
    assert vars(arguments) == before


@pytest.mark.parametrize(
    "flags",
    [
        "--input_infer_model_path a/b", "--moving_rate 1", "--algo_list median", "--gradient_accumulation_steps 0",
        "--fp16 --device cpu", "--width_mult_list abs(1)",
    ],
)  # fmt: skip
def test_what_would_be_ignored_parses_and_is_then_refused(flags, tmp_path):
    trainer = classifier_trainer(tmp_path)
    (trainer.args,) = parse(f"--output_dir {tmp_path / 'refused'} {flags}")
    with pytest.raises(InputError, match=flags.split()[0]):
        trainer.compress()
    assert not (tmp_path / "refused").exists()


def test_options_for_train_pass_and_only_the_misleading_ones_warn(capsys):
    harmless = "--evaluation_strategy steps --save_total_limit 1 --load_best_model_at_end --disable_tqdm true"
    read_options(*parse(f"--output_dir out {harmless}"), Options)
    read_options(*parse("--output_dir out --strategy ptq --gradient_accumulation_steps 4"), Options)
    assert "warning:" not in capsys.readouterr().err
    read_options(*parse("--output_dir out --eval_steps 7 --metric_for_best_model f1 --prune_embeddings"), Options)
    assert capsys.readouterr().err.count("warning:") == 3
