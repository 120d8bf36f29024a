"""`prune`: the order of elimination, the sharing of the budget, and the refit."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from jobs import OUTPUTS, assert_equal, dev_features, logits_of, make_data
from tiny import tiny_model

from compression_core.batches import length
from compression_core.models.model import weights_of
from compression_core.pruning import text
from compression_core.pruning.flops import FlopCounter, allot
from compression_core.pruning.obs import DAMPING, RemovalOrder, eliminate
from compression_core.pruning.pruner import LEAST_EXAMPLES, TOKENS, Pruner, prune
from compression_core.pruning.reconstruction import refit
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.pruning.surgery import keep, with_first_layers
from compression_core.quantization.spec import QuantizationSpec
from slimline.data.augmentation import AugmentedText
from slimline.export.exporter import Exporter
from slimline.export.parity import Parity


def error(data, model, original):
    return np.mean((logits_of(data, model) - logits_of(data, original)) ** 2)


def test_a_unit_that_another_repeats_goes_first_however_large_it_is():
    random = np.random.default_rng(0)
    units = random.standard_normal((4000, 6))
    units[:, 5] = units[:, 0]
    weight = np.eye(6) * [2, 1, 1, 1, 1, 3]
    assert eliminate(np.cov(units.T), weight, np.eye(6), 1, 1).order[-1] == 0


@pytest.mark.parametrize("unit_size", [1, 2])
def test_each_harm_is_what_least_squares_leaves(unit_size):
    random = np.random.default_rng(1)
    mixing, weight, slopes = (random.standard_normal(shape) for shape in ((12, 12), (12, 5), (5, 5)))
    covariance, slopes = mixing @ mixing.T, slopes @ slopes.T
    ladder = eliminate(covariance, weight, slopes, unit_size, 2)
    damped = covariance + np.diag(DAMPING * (np.diag(covariance) + np.median(np.diag(covariance))) / 2)
    for size, harm in zip(ladder.sizes, ladder.harms, strict=True):
        rows = (ladder.kept(size)[:, None] * unit_size + np.arange(unit_size)).ravel()
        missed = weight.copy()
        missed[rows] -= np.linalg.solve(damped[np.ix_(rows, rows)], damped[rows] @ weight)
        assert harm == pytest.approx(np.trace(missed.T @ damped @ missed @ slopes), abs=1e-6)


def test_the_budget_goes_where_it_removes_the_most_harm():
    harms = {Sublayer(0, True): [0, 5, 20, 90], Sublayer(0, False): [0, 0.1, 0.3, 0.6], Sublayer(1, True): [0, 1, 3, 9]}
    ladders = {
        place: RemovalOrder(np.arange(3), np.arange(3, -1, -1), np.array(found)) for place, found in harms.items()
    }

    def total(sizes):
        return sum(found[3 - size] for found, size in zip(harms.values(), sizes, strict=True))

    for budget in range(10):
        affordable = [sizes for sizes in itertools.product(range(4), repeat=3) if sum(sizes) <= budget]
        assert tuple(allot(ladders, dict.fromkeys(ladders, 1), budget).values()) == min(affordable, key=total)


@pytest.mark.parametrize("head", OUTPUTS)
def test_prune_keeps_its_share_without_labels_and_leaves_its_input_alone(tmp_path, head):
    model = tiny_model(tmp_path, head=head, layers=3)
    data, before = make_data(model, rows=300, labelled=False, keep_flops=0.6), weights_of(model.network)
    pruned = prune(model, data)
    lengths = np.array([length(feature) for feature in AugmentedText(data).sample(TOKENS, LEAST_EXAMPLES)])
    traffic = FlopCounter(lengths.mean(), (lengths**2).sum() / lengths.sum(), model.head_reads_cls)
    assert 0.55 < traffic.operations(pruned.config) / traffic.operations(model.config) <= 0.6
    assert len({*pruned.config.neurons}) > 1
    assert all(np.array_equal(array, before[name]) for name, array in weights_of(model.network).items())


def test_the_refit_repairs_most_of_a_cut_and_the_ranking_beats_its_reverse(tmp_path):
    model = tiny_model(tmp_path, head="TokenClassification")
    data = make_data(model, rows=300)
    pruner = Pruner(model, data, AugmentedText(data).sample(6000))
    sizes = {place: place.count(model.config) // 2 for place in sublayers(model.config)}
    best, worst = ([pruner.ladders[p].order[::way][:size] for p, size in sizes.items()] for way in (1, -1))
    cut, reverse = (keep(model, kept[::2], kept[1::2]) for kept in (best, worst))
    repaired = error(data, pruner.prune(sizes), model)
    assert repaired < error(data, cut, model) / 2
    assert repaired < error(data, refit(reverse, model, pruner.pages), model)


def test_dead_sublayers_go_whole_and_nothing_changes(tmp_path):
    model = tiny_model(tmp_path, head="TokenClassification")
    for block in (model.encoder.layers[0].linear2, model.encoder.layers[1].self_attn.out_proj):
        block.weight.set_value(0 * block.weight.numpy())
    data = make_data(model, rows=300, keep_flops=0.5)
    pruned = prune(model, data)
    assert (pruned.config.heads, pruned.config.neurons) == ((4, 0), (0, 64))
    assert_equal(logits_of(data, pruned), logits_of(data, model), 1e-3)  # the refit's targets are in half precision


def test_one_first_token_layer_is_exact_and_a_refit_repairs_more(tmp_path):
    model = tiny_model(tmp_path, layers=4)
    data = make_data(model, rows=300)
    assert_equal(logits_of(data, with_first_layers(model, 1)), logits_of(data, model))
    narrowed = with_first_layers(model, 3)
    refitted = Pruner(model, data, AugmentedText(data).sample(8000)).prune({}, first_layers=3)
    assert refitted.shape == replace(model.config, first_layers=3)
    assert error(data, refitted, model) < error(data, narrowed, model) / 2
    exporter = Exporter(refitted, data, Parity(data.signature, dev_features(data)))
    for plain in (False, True):
        assert max(exporter.save(tmp_path / "model", QuantizationSpec(), plain=plain).differences.values()) < 1e-4


def test_the_shortcut_for_training_gives_the_same_logits(tmp_path):
    model = with_first_layers(tiny_model(tmp_path, layers=3), 2)
    data = make_data(model)
    expected = logits_of(data, model)
    for block in model.encoder.layers:
        block.self_attn.folds = True
    assert_equal(logits_of(data, model), expected)


def test_changed_text_keeps_its_markers_and_most_of_its_tokens(tmp_path, monkeypatch):
    data = make_data(tiny_model(tmp_path), rows=300)
    changed = [np.array(feature.inputs["input_ids"]) for feature in AugmentedText(data).sample(5000)]
    monkeypatch.setattr(text, "CHANGED_SHARE", 0)
    plain = [feature.inputs["input_ids"] for feature in AugmentedText(data).sample(5000)]
    assert all((a[0], a[-1]) == (b[0], b[-1]) for a, b in zip(changed, plain, strict=True))
    assert 0.02 < np.mean(np.concatenate(changed) != np.concatenate(plain)) < 0.08


def test_text_is_about_as_long_as_the_dev_file(tmp_path):
    data = make_data(tiny_model(tmp_path), rows=600)
    rows, encode = data.task.splits.train, data.task.evaluator.encode
    lengths = np.array([length(feature) for feature in encode(rows.take())])
    long = rows.subset(np.flatnonzero(lengths > np.median(lengths)))
    data = replace(data, task=replace(data.task, splits=replace(data.task.splits, dev=long)))
    assert np.mean([length(feature) > np.median(lengths) for feature in AugmentedText(data).sample(5000)]) > 0.65
