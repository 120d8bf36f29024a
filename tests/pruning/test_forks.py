"""Forked FFNs: what one computes in every runtime, and how one is chosen and fitted."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from compression_core.pruning.forks import Fork
from jobs import OUTPUTS, assert_equal, dev_features, logits_of, make_data
from runs import compress, status_of
from tiny import tiny_model

from compression_core.models.checkpoint import save_checkpoint
from compression_core.models.loading import load_model
from compression_core.models.model import weights_of
from compression_core.models.source import open_source
from compression_core.pruning.obs import RemovalOrder
from compression_core.pruning.pruner import Pruner
from compression_core.pruning.sublayers import Sublayer
from compression_core.pruning.surgery import keep, lowest_layers, with_forks
from compression_core.pruning.token_pruning import SHARES, token_shares
from compression_core.quantization.ptq import quantise
from compression_core.quantization.spec import QuantizationSpec
from slimline.data.augmentation import AugmentedText
from slimline.export.exporter import Exporter
from slimline.export.parity import Parity
from slimline.search.frontier import FORK_TIME, Frontier

FIRST, SECOND = Sublayer(0, attends=False), Sublayer(1, attends=False)
HEADS = [np.arange(4)] * 3


def forked(tmp_path, head="TokenClassification", **variant):
    model = tiny_model(tmp_path, head=head, layers=3)
    model = model.with_encoder(replace(model.config, **variant), weights_of(model.encoder))
    data = make_data(model, rows=300, algo_list=("avg",), batch_size_list=(8,), max_logit_error=9)
    pruner = Pruner(model, data, AugmentedText(data).sample(3000))
    return pruner.prune({FIRST: 56, SECOND: 48}, shares={1: 0.8}, forks={0: Fork(0.6, 24), 1: Fork(0.3, 8)}), data


def exporter_of(model, data):
    return Exporter(model, data, Parity(data.signature, dev_features(data)))


@pytest.mark.parametrize(("bias", "branch"), [(1, range(40)), (-1, range(40, 64))])
def test_a_fork_that_sends_every_token_one_way_is_that_branch_alone(tmp_path, bias, branch):
    model = tiny_model(tmp_path, head="TokenClassification", layers=3)
    data, one_way = make_data(model), with_forks(model, {1: 40})
    one_way.encoder.layers[1].fork.bias.set_value(np.float32([bias]))
    expected = logits_of(data, keep(model, HEADS, [range(64), branch, range(64)]))
    assert_equal(logits_of(data, one_way), expected)
    assert_equal(logits_of(data, exporter_of(one_way, data).runner(QuantizationSpec())), expected)


@pytest.mark.parametrize(("head", "pre_norm"), [*((head, False) for head in OUTPUTS), ("TokenClassification", True)])
def test_forks_pick_their_shares_in_every_runtime_at_any_batch_size_and_reload(tmp_path, head, pre_norm):
    model, data = forked(tmp_path, head, pre_norm=pre_norm)
    assert (model.config.neurons, model.config.forks) == ((80, 56, 64), (56, 48, 0))
    assert token_shares(model, data.signature, dev_features(data))[1] == pytest.approx([0.6, 0.3, 0], abs=0.13)
    exporter, expected = exporter_of(model, data), logits_of(data, model)
    assert max(exporter.save(tmp_path / "saved", QuantizationSpec(), plain=True).differences.values()) < 1e-4
    for size in (1, 16):
        assert_equal(logits_of(data, exporter.runner(QuantizationSpec()), size), expected, 1e-4)
    (tmp_path / "again").mkdir()
    save_checkpoint(model, tmp_path / "again")
    assert_equal(logits_of(data, load_model(open_source(str(tmp_path / "again")), model.head)), expected)


def test_both_graphs_agree_on_a_quantised_fork_with_either_kind_of_scale(tmp_path):
    model, data = forked(tmp_path)
    exporter = exporter_of(model, data)
    plans = [found.plan for found in quantise(model, data, exporter.runner)]
    assert {plan.has_static_scales for plan in plans} == {False, True}
    for plan in plans:
        assert "layers.0.ffn_out" in plan.inputs
        exporter.save(tmp_path / "saved", plan)  # raises if they differ by more than rounding


def test_a_cut_moves_the_fork_or_ends_it(tmp_path):
    model = with_forks(tiny_model(tmp_path, layers=3), {0: 40, 1: 40, 2: 40})
    assert keep(model, HEADS, [range(30, 50), range(40), range(45, 64)]).shape.forks == (10, 0, 0)
    assert keep(model, HEADS, [range(40), [], range(45, 64)]).shape.forks == ()
    assert lowest_layers(model, 2).shape.forks == (40, 40)


def test_a_forked_checkpoint_can_be_pruned_but_is_no_teacher(tmp_path, capsys):
    (folder := tmp_path / "forked").mkdir()
    model = with_forks(tiny_model(tmp_path), {0: 40})
    model.encoder.layers[0].fork.weight.set_value(np.eye(32, 1, dtype=np.float32) * 100)
    save_checkpoint(model, folder)
    (text := tmp_path / "text.txt").write_text("".join(f"the film was {word}\n" for word in ("great", "dull")) * 20)
    options = {"model_name_or_path": folder, "train_file": text}
    assert status_of("seq-cls", strategy="auto", output_dir=tmp_path / "auto", **options) == 2
    assert "has forked FFNs" in capsys.readouterr().err
    report = compress("seq-cls", tmp_path / "out", strategy="prune", keep_flops=0.9, **options)
    assert 0 < report["candidates"][-1]["wide_neurons"][0] <= report["original"]["wide_neurons"][0] == 40
    assert "serve the rest" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(("skew", "forks"), [(0.1, True), (1, False)])
@pytest.mark.parametrize("price", [0.5, 3])
def test_the_fork_chosen_is_the_best_of_all_and_needs_unequal_tokens(price, skew, forks):
    sizes, masses = np.arange(64, -1, -8), SHARES**skew
    ladder = RemovalOrder(np.arange(64), sizes, 4 * (1 - sizes / 64) ** 3)
    found = Frontier({FIRST: ladder}, {FIRST: 1 / 64}, np.array([0.02]), np.ones(1), {}, {FIRST: masses}).best(price)
    totals = [*ladder.harms + price * sizes / 64]
    for (share, mass), wide, narrow in itertools.product(zip(SHARES, masses, strict=True), range(8), range(8)):
        time = (share * sizes[wide] + (1 - share) * sizes[narrow]) / 64 + FORK_TIME * 0.02
        totals.append(mass * ladder.harms[wide] + (1 - mass) * ladder.harms[narrow] + price * time)
    assert found.harm + price * (found.time - 0.02) == pytest.approx(min(totals))
    assert bool(found.forks) == forks
