"""The command line of PaddleNLP's own example, with a model of the same shape and a sample of the data."""

import json
import shlex

import numpy as np
import pytest
from paddlenlp.transformers import ErnieConfig, ErnieModel
from runs import SCRIPTS, in_new_process
from task_building import REAL_DATA, needs_real_data

from compression_core.models.model import seeded
from slimline.export.paddle_graph import predictor_runner

pytestmark = [pytest.mark.slow, needs_real_data]

COMMAND = """--dataset {data} --model_name_or_path {model}
    --per_device_train_batch_size 32 --output_dir ./test --per_device_eval_batch_size 32 --num_train_epochs 5
    --width_mult_list 2/3 --batch_size_list 4 --algo_list 'abs_max' --strategy 'dynabert ptq embeddings'
    --onnx_format False"""
SAMPLED = {"max_train_samples": 32, "max_eval_samples": 16}  # all the rows take a quarter of an hour
LAYERS, HIDDEN, HEADS, NEURONS, TOKENS = 4, 312, 12, 1248, 40_000


def write_ernie(folder):
    """Save a random model of the shape of ernie-3.0-tiny-nano-v2-zh. Like that one, it has no head."""
    config = ErnieConfig(
        vocab_size=TOKENS, hidden_size=HIDDEN, num_hidden_layers=LAYERS, num_attention_heads=HEADS,
        intermediate_size=NEURONS, max_position_embeddings=2048, type_vocab_size=4, use_task_id=False,
    )  # fmt: skip
    with seeded(0):
        ErnieModel(config).save_pretrained(str(folder))
    blocks = (0x21, 0x7F), (0x2010, 0x2027), (0x3001, 0x3020), (0xFF01, 0xFF5F), (0x4E00, 0x9FA6)
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *(chr(code) for ends in blocks for code in range(*ends))]
    tokens += [f"[unused{index}]" for index in range(TOKENS - len(tokens))]
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n", encoding="utf-8")
    return folder


def test_it_writes_what_paddlenlp_wrote(tmp_path):
    command = COMMAND.format(data=REAL_DATA / "cluewsc2020", model=write_ernie(tmp_path / "ernie"))
    done = in_new_process(SCRIPTS["seq-cls"], *shlex.split(command), cwd=tmp_path, **SAMPLED)
    assert done.returncode == 0, done.stderr
    base = tmp_path / "test/width_mult_0.67"
    assert (base / "model_state.pdparams").is_file()
    assert (base / "config.json").is_file()
    narrow = json.loads((tmp_path / "test/report.json").read_text())["candidates"][-1]
    assert (narrow["heads"], narrow["neurons"]) == ([8] * LAYERS, [832] * LAYERS)

    ids, prefixes = np.array([[1, 300, 400, 2]]), ("model", "abs_max4_1/int8", "abs_max4_1/quant_emb")
    inputs = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
    for prefix in prefixes:
        assert predictor_runner(base / prefix, "int64", 1)(inputs)[0].shape == (1, 2)
    whole, int8, quant_emb = ((base / f"{prefix}.pdiparams").stat().st_size for prefix in prefixes)
    assert quant_emb < 0.3 * whole < int8 < whole
