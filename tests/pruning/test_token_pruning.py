"""Token pruning: what a gate does in every runtime, and how gates are chosen and fitted."""

import functools
import itertools

import numpy as np
import pytest
from jobs import assert_equal, dev_batch, dev_features, every_head, logits_of, make_data
from tiny import tiny_model

from compression_core.models.checkpoint import save_checkpoint
from compression_core.models.loading import load_model
from compression_core.models.source import open_source
from compression_core.pruning.pruner import Pruner
from compression_core.pruning.surgery import with_cls_layers, with_gates
from compression_core.pruning.token_pruning import SHARES, fit_gate, token_shares
from compression_core.quantization.spec import QuantizationSpec
from slimline.data.augmentation import AugmentedText
from slimline.export.exporter import ModelExporter
from slimline.methods.prune import pruning_batches
from slimline.methods.ptq import ptq
from slimline.search.frontier import Frontier


def with_fitted_gates(model, data, shares):
    return Pruner(model, data.task.outputs, pruning_batches(data, AugmentedText(data).sample(4000))).prune(
        {}, 0, shares
    )


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    """A function that gives, for a head, a model with fitted gates and its data."""

    @functools.cache
    def make(head):
        model = tiny_model(tmp_path_factory.mktemp("model"), head=head, layers=5)
        data = make_data(model, rows=300, algo_list=("avg",), batch_size_list=(8,), max_logit_error=1e-3)
        return with_fitted_gates(model, data, {1: 0.7, 3: 0.4}), data

    return make


def dev_shares(model, data):
    return token_shares(model, [dev_batch(data, slice(None))])


def test_open_gates_change_nothing(tmp_path):
    model = tiny_model(tmp_path, head="TokenClassification", layers=3)
    data = make_data(model)
    assert_equal(logits_of(data, with_gates(model, (1, 2))), logits_of(data, model))


def test_a_gate_is_the_same_as_leaving_the_tokens_out(gated):
    model, data = gated("TokenClassification")
    model = model.copy()
    batch, outputs = dev_batch(data), []
    model.encoder.register_forward_post_hook(lambda _, __, result: outputs.append(result))
    with model.tracing() as trace:
        model(batch.inputs)
    states, packings = trace.states, trace.packings
    gate, kept = model.encoder.gates["1"], packings[2].token_indices(states[2])
    wanted = (states[1].numpy() @ gate.weight.numpy() + gate.bias.numpy()).ravel() > 0
    assert {*kept} == {*np.flatnonzero(wanted), *batch.starts}
    assert len(kept) < len(wanted)

    first = kept[kept < batch.lengths[0]]  # the first sequence's survivors, run through the layer by themselves
    alone = with_gates(model, ()).encoder
    alone.layers = alone.layers[1:2]
    assert_equal(alone(states[1][first.tolist()].unsqueeze(0))[0].numpy(), states[2][: len(first)].numpy())

    final, survivors = outputs[0].numpy()[batch.real], packings[-1].token_indices(states[-1])
    assert_equal(final[survivors], states[-1].numpy())
    assert (np.delete(final, survivors, axis=0) == model.encoder.filler.numpy()).all()


@pytest.mark.parametrize("head", every_head(quick="TokenClassification"))
def test_gates_keep_their_shares_in_every_runtime_at_any_batch_size_and_reload(gated, tmp_path, head):
    model, data = gated(head)
    features = dev_features(data)
    assert dev_shares(model, data) == pytest.approx([1, 0.7, 0.7, 0.4, 0.4], abs=0.12)
    exporter = ModelExporter(model, data, features)
    for baseline in (True, False):
        saved = exporter.save(tmp_path / "saved", QuantizationSpec(), baseline=baseline)
        assert max(saved.differences.values()) < 1e-4
    for alone, together in zip(*(data.signature.run(saved.runner, features, size) for size in (1, 16)), strict=True):
        assert_equal(alone[0], together[0])
    (tmp_path / "again").mkdir()
    save_checkpoint(model, tmp_path / "again")
    assert_equal(logits_of(data, load_model(open_source(str(tmp_path / "again")), model.head)), logits_of(data, model))


def test_gates_go_with_cls_layers(gated, tmp_path):
    model, data = gated("SequenceClassification")
    model = with_cls_layers(model, 2)
    exporter = ModelExporter(model, data, dev_features(data))
    assert max(exporter.save(tmp_path / "saved", QuantizationSpec(), baseline=True).differences.values()) < 1e-4
    assert_equal(logits_of(data, exporter.runner(QuantizationSpec())), logits_of(data, model))


@pytest.mark.slow
def test_gates_and_cls_layers_go_with_ptq_and_more_token_pruning(gated):
    model, data = gated("SequenceClassification")
    model = with_cls_layers(model, 2)
    exporter = ModelExporter(model, data, dev_features(data))
    assert all(found.error <= 1e-3 for found in ptq(exporter, data))
    again = with_fitted_gates(model, data, {1: 0.7, 2: 0.5, 3: 0.3})
    assert dev_shares(again, data)[1:4] == pytest.approx([0.7, 0.5, 0.3], abs=0.12)


def test_a_gate_learns_the_logarithm_of_the_importance():
    states = np.random.default_rng(0).standard_normal((100_000, 4)).astype(np.float32) * [1, 1, 10, 1] + 3
    truth = np.array([0.5, 0, -0.1, 0, -1.2])
    assert fit_gate(states.astype(np.float32), np.exp(states @ truth[:4] + truth[4])) == pytest.approx(truth, abs=0.06)


@pytest.mark.parametrize("price", [0.01, 1, 5, 50])
def test_the_gates_chosen_are_the_best_of_all(price):
    saliencies, times = {1: 40 * (1 - SHARES) ** 3, 3: 9 * (1 - SHARES) ** 3}, np.full(6, 0.3)
    found = Frontier({}, {}, 0, times, np.ones(6), saliencies).best(price)

    def total(early, late):
        gates = SHARES[early] * (early > 0) + SHARES[late] * (late > early)
        time = 0.3 * (1 + 2 * SHARES[early] + 3 * SHARES[late] + gates)
        return saliencies[1][early] + saliencies[3][late] - saliencies[3][early] + price * time

    pairs = itertools.combinations_with_replacement(range(len(SHARES)), 2)
    early = int(np.argmin(abs(SHARES - found.token_shares.get(1, 1))))
    late = int(np.argmin(abs(SHARES - found.token_shares.get(3, SHARES[early]))))
    assert found.saliency == pytest.approx(saliencies[1][early] + saliencies[3][late] - saliencies[3][early])
    assert total(early, late) == pytest.approx(min(itertools.starmap(total, pairs)))
