"""Dropping tokens: what a gate does in every runtime, and how gates are chosen and fitted."""

import itertools

import numpy as np
import pytest
from jobs import OUTPUTS, assert_equal, dev_features, logits_of, make_data
from runs import status_of
from tiny import tiny_model

from compression_core.models.checkpoint import save_checkpoint
from compression_core.models.loading import load_model
from compression_core.models.source import open_source
from compression_core.pruning.pruner import Pruner
from compression_core.pruning.surgery import with_first_layers, with_gates
from compression_core.pruning.token_pruning import SHARES, fit_gate, token_shares
from compression_core.quantization.ptq import quantise
from compression_core.quantization.spec import QuantizationSpec
from slimline.data.augmentation import AugmentedText
from slimline.export.exporter import Exporter
from slimline.export.parity import Parity
from slimline.search.frontier import Frontier


def gated(tmp_path, head="TokenClassification"):
    model = tiny_model(tmp_path, head=head, layers=5)
    data = make_data(model, rows=300, algo_list=("avg",), batch_size_list=(8,), max_logit_error=1e-3)
    return Pruner(model, data, AugmentedText(data).sample(4000)).prune({}, shares={1: 0.7, 3: 0.4}), data


def test_open_gates_change_nothing(tmp_path):
    model = tiny_model(tmp_path, head="TokenClassification", layers=3)
    data = make_data(model)
    assert_equal(logits_of(data, with_gates(model, (1, 2))), logits_of(data, model))


def test_a_gate_is_the_same_as_leaving_the_tokens_out(tmp_path):
    model, data = gated(tmp_path)
    batch, states, packings = data.signature.collate(dev_features(data)[:6]), [], []
    with model.encoder_arguments(record=states, packings=packings):
        output = model.encoder.register_forward_post_hook(
            lambda _, __, result: states.append(result[0] if isinstance(result, tuple) else result)
        )
        model(batch.inputs)
        output.remove()
    gate, kept = model.encoder.gates["1"], packings[2].origins_of(states[2])
    wanted = (states[1].numpy() @ gate.weight.numpy() + gate.bias.numpy()).ravel() > 0
    assert {*kept} == {*np.flatnonzero(wanted), *batch.starts}
    assert len(kept) < len(wanted)

    first = kept[kept < batch.lengths[0]]  # the first sequence's survivors, run through the layer by themselves
    alone = with_gates(model, ()).encoder
    alone.layers = alone.layers[1:2]
    assert_equal(alone(states[1][first.tolist()].unsqueeze(0))[0].numpy(), states[2][: len(first)].numpy())

    final, survivors = states[-1].numpy()[batch.real], packings[-1].origins_of(states[-2])
    assert_equal(final[survivors], states[-2].numpy())
    assert (np.delete(final, survivors, axis=0) == model.encoder.filler.numpy()).all()


@pytest.mark.parametrize("head", OUTPUTS)
def test_gates_keep_their_shares_in_every_runtime_at_any_batch_size_and_reload(tmp_path, head):
    model, data = gated(tmp_path, head)
    features = dev_features(data)
    assert token_shares(model, data.signature, features)[0] == pytest.approx([1, 0.7, 0.7, 0.4, 0.4], abs=0.12)
    exporter = Exporter(model, data, Parity(data.signature, features))
    for plain in (True, False):
        saved = exporter.save(tmp_path / "saved", QuantizationSpec(), plain=plain)
        assert max(saved.differences.values()) < 1e-4
    for alone, together in zip(*(data.signature.run(saved.runner, features, size) for size in (1, 16)), strict=True):
        assert_equal(alone[0], together[0])
    (tmp_path / "again").mkdir()
    save_checkpoint(model, tmp_path / "again")
    assert_equal(logits_of(data, load_model(open_source(str(tmp_path / "again")), model.head)), logits_of(data, model))


def test_gates_go_with_first_token_layers_quantisation_and_another_cut(tmp_path):
    model, data = gated(tmp_path, "SequenceClassification")
    model = with_first_layers(model, 2)
    exporter = Exporter(model, data, Parity(data.signature, dev_features(data)))
    assert max(exporter.save(tmp_path / "saved", QuantizationSpec(), plain=True).differences.values()) < 1e-4
    assert all(found.error <= 1e-3 for found in quantise(model, data, exporter.runner))
    again = Pruner(model, data, AugmentedText(data).sample(4000)).prune({}, shares={1: 0.7, 2: 0.5, 3: 0.3})
    assert token_shares(again, data.signature, dev_features(data))[0][1:4] == pytest.approx([0.7, 0.5, 0.3], abs=0.12)


@pytest.mark.parametrize("strategy", ["auto", "dynabert"])
def test_a_model_that_drops_tokens_is_refused_as_a_teacher(tmp_path, capsys, strategy):
    (folder := tmp_path / "gated").mkdir()
    save_checkpoint(with_gates(tiny_model(tmp_path), (1,)), folder)
    (text := tmp_path / "text.txt").write_text("".join(f"the film was {word}\n" for word in ("great", "dull")) * 20)
    options = {"model_name_or_path": folder, "train_file": text, "output_dir": tmp_path / "out"}
    assert status_of("seq-cls", strategy=strategy, **options) == 2
    assert "drops tokens" in capsys.readouterr().err


def test_a_gate_learns_the_logarithm_of_the_need():
    states = np.random.default_rng(0).standard_normal((100_000, 4)).astype(np.float32) * [1, 1, 10, 1] + 3
    truth = np.array([0.5, 0, -0.1, 0, -1.2])
    assert fit_gate(states.astype(np.float32), np.exp(states @ truth[:4] + truth[4])) == pytest.approx(truth, abs=0.06)


@pytest.mark.parametrize("price", [0.01, 1, 5, 50])
def test_the_gates_chosen_are_the_best_of_all(price):
    harms, times = {1: 40 * (1 - SHARES) ** 3, 3: 9 * (1 - SHARES) ** 3}, np.full(6, 0.3)
    found = Frontier({}, {}, times, np.ones(6), harms).best(price)

    def total(early, late):
        gates = SHARES[early] * (early > 0) + SHARES[late] * (late > early)
        time = 0.3 * (1 + 2 * SHARES[early] + 3 * SHARES[late] + gates)
        return harms[1][early] + harms[3][late] - harms[3][early] + price * time

    pairs = itertools.combinations_with_replacement(range(len(SHARES)), 2)
    assert found.harm + price * found.time == pytest.approx(min(itertools.starmap(total, pairs)))
