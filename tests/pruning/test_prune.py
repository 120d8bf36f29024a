"""`prune`: the order of removal, the allocation of the FLOPs, and reconstruction."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from jobs import assert_equal, dev_features, every_head, logits_of, make_data
from tiny import tiny_model

from compression_core.batches import length
from compression_core.models.model import weights_of
from compression_core.pruning.flops import FlopCounter, allocate
from compression_core.pruning.obs import DAMPING, RemovalOrder, removal_order
from compression_core.pruning.pruner import Pruner
from compression_core.pruning.reconstruction import reconstruct
from compression_core.pruning.sublayers import Sublayer, sublayers
from compression_core.pruning.surgery import keep_units, with_cls_layers
from compression_core.quantization.spec import QuantizationSpec
from slimline.data import augmentation
from slimline.data.augmentation import AugmentedText
from slimline.export.exporter import ModelExporter
from slimline.methods.prune import LEAST_EXAMPLES, TOKENS, prune_on_training_text, pruning_batches


def error(data, model, original):
    return np.mean((logits_of(data, model) - logits_of(data, original)) ** 2)


def pruner_of(model, data, tokens):
    return Pruner(model, data.task.outputs, pruning_batches(data, AugmentedText(data).sample(tokens)))


def test_a_unit_that_another_repeats_goes_first_however_large_it_is():
    random = np.random.default_rng(0)
    units = random.standard_normal((4000, 6))
    units[:, 5] = units[:, 0]
    weight = np.eye(6) * [2, 1, 1, 1, 1, 3]
    assert removal_order(np.cov(units.T), weight, np.eye(6), 1, 1).order[-1] == 0


@pytest.mark.parametrize("unit_size", [1, 2])
def test_each_saliency_is_what_least_squares_leaves(unit_size):
    random = np.random.default_rng(1)
    mixing, weight, fisher = (random.standard_normal(shape) for shape in ((12, 12), (12, 5), (5, 5)))
    covariance, fisher = mixing @ mixing.T, fisher @ fisher.T
    order = removal_order(covariance, weight, fisher, unit_size, 2)
    damped = covariance + np.diag(DAMPING * (np.diag(covariance) + np.median(np.diag(covariance))) / 2)
    for size, saliency in zip(order.sizes, order.saliencies, strict=True):
        rows = (order.kept(size)[:, None] * unit_size + np.arange(unit_size)).ravel()
        missed = weight.copy()
        missed[rows] -= np.linalg.solve(damped[np.ix_(rows, rows)], damped[rows] @ weight)
        assert saliency == pytest.approx(np.trace(missed.T @ damped @ missed @ fisher), abs=1e-6)


def test_the_budget_goes_where_it_keeps_the_most_saliency():
    saliencies = {
        Sublayer(0, True): [0, 5, 20, 90],
        Sublayer(0, False): [0, 0.1, 0.3, 0.6],
        Sublayer(1, True): [0, 1, 3, 9],
    }
    orders = {
        sublayer: RemovalOrder(np.arange(3), np.arange(3, -1, -1), np.array(found))
        for sublayer, found in saliencies.items()
    }

    def total(sizes):
        return sum(found[3 - size] for found, size in zip(saliencies.values(), sizes, strict=True))

    for budget in range(10):
        affordable = [sizes for sizes in itertools.product(range(4), repeat=3) if sum(sizes) <= budget]
        assert tuple(allocate(orders, dict.fromkeys(orders, 1), budget).values()) == min(affordable, key=total)


@pytest.mark.parametrize("head", every_head(quick="QuestionAnswering"))
def test_prune_keeps_its_share_without_labels_and_leaves_its_input_alone(tmp_path, head):
    model = tiny_model(tmp_path, head=head, layers=3)
    data, before = make_data(model, rows=300, labelled=False, keep_flops=0.6), weights_of(model.network)
    pruned = prune_on_training_text(model, data)
    lengths = np.array([length(feature) for feature in AugmentedText(data).sample(TOKENS, LEAST_EXAMPLES)])
    flops = FlopCounter.for_lengths(lengths, model.head_reads_cls)
    assert 0.55 < flops.total(pruned.config) / flops.total(model.config) <= 0.6
    assert len({*pruned.config.neurons}) > 1
    assert all(np.array_equal(array, before[name]) for name, array in weights_of(model.network).items())


def test_reconstruction_repairs_most_of_the_error_and_the_ranking_beats_its_reverse(tmp_path):
    model = tiny_model(tmp_path, head="TokenClassification")
    data = make_data(model, rows=300)
    pruner = pruner_of(model, data, 6000)
    sizes = {sublayer: sublayer.count(model.config) // 2 for sublayer in sublayers(model.config)}
    best, worst = ([pruner.orders[p].order[::way][:size] for p, size in sizes.items()] for way in (1, -1))
    pruned, reverse = (keep_units(model, kept[::2], kept[1::2]) for kept in (best, worst))
    repaired = error(data, pruner.prune(sizes), model)
    assert repaired < error(data, pruned, model) / 2
    assert repaired < error(data, reconstruct(reverse, model, pruner.cache), model)


def test_dead_sublayers_go_whole_and_nothing_changes(tmp_path):
    model = tiny_model(tmp_path, head="TokenClassification")
    for block in (model.encoder.layers[0].linear2, model.encoder.layers[1].self_attn.out_proj):
        block.weight.set_value(0 * block.weight.numpy())
    data = make_data(model, rows=300, keep_flops=0.5)
    pruned = prune_on_training_text(model, data)
    assert (pruned.config.heads, pruned.config.neurons) == ((4, 0), (0, 64))
    assert_equal(
        logits_of(data, pruned), logits_of(data, model), 1e-3
    )  # reconstruction's targets are in half precision


def test_one_cls_layer_is_exact_and_reconstruction_repairs_more(tmp_path):
    model = tiny_model(tmp_path, layers=4)
    data = make_data(model, rows=300)
    assert_equal(logits_of(data, with_cls_layers(model, 1)), logits_of(data, model))
    narrowed = with_cls_layers(model, 3)
    reconstructed = pruner_of(model, data, 8000).prune({}, cls_layers=3)
    assert reconstructed.config == replace(model.config, first_layers=3)
    assert error(data, reconstructed, model) < error(data, narrowed, model) / 2
    exporter = ModelExporter(reconstructed, data, dev_features(data))
    for baseline in (False, True):
        assert max(exporter.save(tmp_path / "model", QuantizationSpec(), baseline=baseline).differences.values()) < 1e-4


def test_augmented_text_keeps_its_markers_and_most_of_its_tokens(tmp_path, monkeypatch):
    data = make_data(tiny_model(tmp_path), rows=300)
    changed = [np.array(feature.inputs["input_ids"]) for feature in AugmentedText(data).sample(5000)]
    monkeypatch.setattr(augmentation, "CHANGED_SHARE", 0)
    unchanged = [feature.inputs["input_ids"] for feature in AugmentedText(data).sample(5000)]
    assert all((a[0], a[-1]) == (b[0], b[-1]) for a, b in zip(changed, unchanged, strict=True))
    assert 0.02 < np.mean(np.concatenate(changed) != np.concatenate(unchanged)) < 0.08


def test_augmented_text_is_about_as_long_as_the_dev_file(tmp_path):
    data = make_data(tiny_model(tmp_path), rows=600)
    rows, encode = data.task.splits.train, data.task.evaluator.encode
    lengths = np.array([length(feature) for feature in encode(rows.take())])
    long = rows.subset(np.flatnonzero(lengths > np.median(lengths)))
    data = replace(data, task=replace(data.task, splits=replace(data.task.splits, dev=long)))
    assert np.mean([length(feature) > np.median(lengths) for feature in AugmentedText(data).sample(5000)]) > 0.65
