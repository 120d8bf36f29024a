"""MPNet, DeBERTa and ModernBERT: against transformers, and under every method."""

import json
from fractions import Fraction

import numpy as np
import paddle
import pytest
import sentencepiece
import tiny
from jobs import OUTPUTS, assert_equal, dev_features, logits_of, make_data, sentences, write_sentiment
from peers import hugging_face
from runs import QUICK_GRID, compress, predict
from tiny_families import CONFIGS, DEBERTA_V3, MODERNBERT, relative_model, write_relative

from compression_core.batches import text_batches
from compression_core.errors import InputError
from compression_core.models.checkpoint import save_checkpoint
from compression_core.models.families import HEAD_KINDS
from compression_core.models.loading import load_model
from compression_core.models.model import weights_of
from compression_core.models.source import open_source
from compression_core.models.students import student_of
from compression_core.pruning.ofa import elastic
from compression_core.pruning.pruner import Pruner, prune
from compression_core.pruning.surgery import at_width, keep_units, with_gates
from compression_core.quantization.ptq import quantize
from compression_core.quantization.spec import QuantizationSpec
from compression_core.task import Head
from slimline.export.exporter import ModelExporter
from slimline.export.onnx_graph import OnnxWriter

LENGTHS = 150, 9, 77  # past every window, and past the last of MPNet's buckets
MASK = np.arange(LENGTHS[0]) < np.array(LENGTHS)[:, None]
IDS = np.where(MASK, np.random.default_rng(0).integers(5, 150, MASK.shape), 1)
INPUTS = {"input_ids": IDS, "attention_mask": MASK.astype(np.int64)}

# The first value of the first output for each of those rows, by head, from `transformers` 4.57.
FROM_TRANSFORMERS = {
    "mpnet": ([0.07204, 0.25217, 0.04008], [1.1226, 1.45829, 2.40404], [1.1226, 1.45829, 2.40404]),
    "deberta-v3": ([-0.2084, -0.41856, -0.98721], [-0.67265, 0.10238, 0.29598], [-0.67265, 0.10238, 0.29598]),
    "deberta-v2": ([-0.96995, -1.26866, -0.6206], [1.6666, -1.23304, 0.24722], [1.6666, -1.23304, 0.24722]),
    "modernbert": ([-0.38103, 1.52954, 3.11269], [-0.38103, 1.52954, 3.11269], [-0.38103, 1.52954, 3.11269]),
    "modernbert-mean": ([1.12023, 2.62929, 1.61229], [-0.38103, 1.52954, 3.11269], [-0.38103, 1.52954, 3.11269]),
}


def real(values):
    return np.asarray(values)[MASK] if np.shape(values)[:2] == MASK.shape else np.asarray(values)


def last_layer(source):
    network = load_model(source, Head("Bare", build=lambda backbone: paddle.nn.LayerList([backbone]))).network
    with paddle.no_grad():
        return network[0](paddle.to_tensor(INPUTS["input_ids"]), attention_mask=paddle.to_tensor(MASK)).numpy()


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_on_a_padded_batch_match_transformers(tmp_path, name):
    for head, wanted in zip(HEAD_KINDS, FROM_TRANSFORMERS[name], strict=True):
        found = relative_model(tmp_path / head, name, head)(INPUTS)[0]
        np.testing.assert_allclose(found.reshape(len(found), -1)[:, 0], wanted, atol=2e-5)


def test_camembert_is_roberta(tmp_path):
    wanted = load_model(open_source(folder := tiny.write_checkpoint(tmp_path, "roberta")))(INPUTS)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "camembert", "architectures": ["CamembertForSequenceClassification"]}
    (folder / "config.json").write_text(json.dumps(config))
    source = open_source(folder)
    assert source.family.name == "camembert"
    np.testing.assert_array_equal(load_model(source)(INPUTS), wanted)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("mpnet", HEAD_KINDS[0]),
        ("deberta-v2", HEAD_KINDS[1]),
        ("deberta-v3", HEAD_KINDS[0]),
        ("modernbert", HEAD_KINDS[0]),
    ],
)
def test_with_tokens_pruned_every_runtime_agrees_and_the_checkpoint_reloads(tmp_path, name, head):
    model = relative_model(tmp_path / "model", name, head, layers=4)
    batches = text_batches(model, sentences(60), 30)
    pruner = Pruner(model, OUTPUTS[head], batches)
    pruned = pruner.prune(pruner.sizes_within(0.7), token_shares={1: 0.8, 2: 0.6})
    data = make_data(pruned)
    exporter, expected = ModelExporter(pruned, data, dev_features(data)), logits_of(data, pruned)
    assert_equal(logits_of(data, exporter.save(tmp_path / "float", QuantizationSpec()).runner), expected, 1e-4)
    assert_equal(logits_of(data, exporter.writer.baseline().runner(1)), expected, 1e-4)
    assert np.median(np.abs(logits_of(data, exporter.runner(quantize(pruned, batches))) - expected)) < 0.1
    save_checkpoint(pruned, tmp_path)
    assert_equal(logits_of(data, load_model(open_source(tmp_path))), expected)


@pytest.mark.parametrize("name", ["mpnet", "deberta-v3", "modernbert"])
def test_tokens_that_stay_keep_their_distances(tmp_path, name):
    """Dropping tokens before a layer is masking them in it."""
    model = with_gates(relative_model(tmp_path, name, HEAD_KINDS[1], layers=2), [1])
    gate, block = model.encoder.gates["1"], model.encoder.layers[1]
    gate.weight.set_value(np.random.default_rng(0).normal(size=(32, 1)).astype("f4"))
    with paddle.no_grad(), model.tracing() as trace:
        model({key: rows[:1] for key, rows in INPUTS.items()})
        kept = trace.packings[2].token_indices(trace.states[2])
        mask = paddle.to_tensor(np.where(np.isin(np.arange(LENGTHS[0]), kept), 0, -1e4).astype("f4"))
        masked, _ = block(trace.states[1], None, trace.packings[0], mask)
        wanted = model.encoder.norm(masked) if model.encoder.norm else masked
    assert 20 < len(kept) < 140
    assert_equal(trace.states[2].numpy(), wanted.numpy()[kept], 1e-4)


@pytest.mark.parametrize("name", ["mpnet", "deberta-v3", "modernbert-mean"])
def test_a_heads_positions_and_a_neurons_gate_go_with_it(tmp_path, name):
    model = relative_model(tmp_path, name)
    shuffled = keep_units(model, [np.array([2, 0, 3, 1])] * 3, [np.arange(64)[::-1]] * 3)
    assert_equal(shuffled(INPUTS)[0], model(INPUTS)[0], 1e-4)
    with elastic(model, Fraction(1, 2)):
        half = model(INPUTS)[0]
    assert_equal(half, at_width(model, Fraction(1, 2))(INPUTS)[0], 1e-4)


@pytest.mark.parametrize("name", ["mpnet", "deberta-v3", "modernbert"])
def test_a_narrower_model_follows_the_original(tmp_path, name):
    model = relative_model(tmp_path, name, HEAD_KINDS[1], layers=2)
    narrow = prune(model, text_batches(model, sentences(400), 100), 1, hidden_size=28)
    (batch,) = text_batches(model, sentences(100, seed=1), 100)
    ours, theirs = (each(batch.inputs)[0][batch.real] for each in (narrow, model))
    assert np.mean((ours - theirs) ** 2) < 0.3 * theirs.var(axis=0).mean()


@pytest.mark.parametrize("modern_is_student", [False, True])
def test_a_student_has_the_positions_of_its_own_kind(tmp_path, modern_is_student):
    modern, bert = relative_model(tmp_path / "modern", "modernbert"), tiny.tiny_model(tmp_path, "roberta")
    original, pretrained = (bert, modern) if modern_is_student else (modern, bert)
    save_checkpoint(student_of(original, pretrained), tmp_path)
    states = []
    for model in load_model(open_source(tmp_path)), pretrained:
        with model.tracing() as trace:
            model.at_every_position(tiny.encode(model.source, ["the film was very good", "a dull plot"]))
        states.append(trace.states[-1].numpy())
    assert_equal(*states, 1e-4)


def test_a_new_modernbert_head_keeps_the_pretrained_dense_layer(tmp_path):
    trained = weights_of(relative_model(tmp_path, "modernbert").network)
    write_relative(tmp_path, "modernbert", architectures=["ModernBertForMaskedLM"])
    new = weights_of(load_model(open_source(tmp_path), Head("TokenClassification", ("a", "b"))).network)
    np.testing.assert_array_equal(new["head.dense.weight"], trained["head.dense.weight"])
    assert not np.array_equal(new["classifier.weight"], trained["classifier.weight"])


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("modernbert", {"rope_scaling": {"rope_type": "yarn"}}),
        ("modernbert", {"rope_parameters": {"full_attention": {"rope_type": "linear", "rope_theta": 1e4}}}),
        ("modernbert", {"classifier_pooling": "max"}),
        ("deberta-v3", {"embedding_size": 16}),
        ("deberta-v2", {"conv_groups": 2}),
    ],
)
def test_a_variant_that_we_lack_is_refused_by_name(tmp_path, name, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        open_source(write_relative(tmp_path, name, **setting))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deberta-v2", "modernbert-mean"])
def test_a_bare_model_goes_through_every_fixed_stage(tmp_path, capsys, name):
    options = {"strategy": "prune dynabert qat embeddings", "keep_flops": 0.8, "prune_embeddings": True, **QUICK_GRID}
    options |= {"learning_rate": 3e-3, "max_steps": 40, "per_device_train_batch_size": 16, "max_metric_drop": 10}
    model, data = write_relative(tmp_path / "model", name, None, layers=2), write_sentiment(tmp_path / "data.tsv", 400)
    report = compress("seq-cls", tmp_path / "out", model_name_or_path=model, train_file=data, **options)
    assert min(candidate["score"] for candidate in report["candidates"]) > 85
    assert predict(capsys, tmp_path / "out", "--text", "the film was great")[0]["label"] == "positive"


@pytest.mark.slow
def test_what_transformers_5_saves_matches_it_at_every_position(tmp_path):
    """With DeBERTa-v3-xsmall's real shape, and the variants that the tiny checkpoints lack."""
    small = {"vocab_size": 200, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "pad_token_id": 1}
    small |= {"intermediate_size": 48, "initializer_range": 0.2}
    xsmall = {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6, "intermediate_size": 1536}
    configs = [
        DEBERTA_V3 | xsmall | {"vocab_size": 128_100, "position_buckets": 256, "initializer_range": 0.05},
        small
        | {
            "model_type": "deberta-v2",
            "relative_attention": True,
            "max_relative_positions": 20,
            "pos_att_type": ["c2p"],
        },
        small
        | MODERNBERT
        | {"norm_bias": True, "attention_bias": True, "global_attn_every_n_layers": 2, "local_rope_theta": 50.0},
        small | {"model_type": "mpnet"},
    ]
    calls = [["on_ids", tmp_path / str(n), HEAD_KINDS[1], IDS.tolist(), LENGTHS, c] for n, c in enumerate(configs)]
    for number, wanted in enumerate(hugging_face(*calls, version=5)):
        tiny._write_tokenizer(tmp_path / str(number), "roberta", tiny.vocabulary("roberta"))
        found = load_model(open_source(tmp_path / str(number)))(INPUTS)[0]
        np.testing.assert_allclose(real(found), real(wanted), atol=1e-4)


@pytest.mark.slow
def test_published_weights_and_debertas_sentencepiece_match_transformers(tmp_path):
    names = "sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base"
    sources, folder = [tiny.published(name, weights=True) for name in names], write_relative(tmp_path, "deberta-v3")
    (folder / "tokenizer.json").unlink()
    with (folder / "spm.model").open("wb") as file:
        ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "vocab_size": 80, "minloglevel": 2}
        pieces = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences(300)), model_writer=file, **ids, **pieces
        )
    texts = ["  The film,  was ﬁne!", "très\tgood [SEP] 中"]
    calls = [["on_ids", name, None, IDS.tolist(), LENGTHS] for name in names]
    results = hugging_face(*calls, *(["token_ids", name, texts] for name in (*names, folder)))
    for source, wanted in zip(sources, results[:2], strict=True):
        # ModernBERT's states reach 24, and transformers' own differ by 1e-4 between float32 and float64.
        tolerance = max(1e-4, 2e-5 * np.abs(real(wanted)).max())
        np.testing.assert_allclose(real(last_layer(source)), real(wanted), atol=tolerance)
    for source, wanted in zip([*sources, open_source(folder)], results[2:], strict=True):
        assert [encoding.ids for encoding in source.tokenizer.encode_batch(texts)] == wanted


@pytest.mark.parametrize("name", ["bert", "one head", "deberta-v3"])
def test_a_rows_hidden_states_are_the_same_to_the_bit_in_any_batch(tmp_path, name):
    """The least difference could move a value to the next INT8 code."""
    model = relative_model(tmp_path, name) if name in CONFIGS else tiny.tiny_model(tmp_path)
    data = make_data(model := keep_units(model, [[0], [1]], [range(64)] * 2) if name == "one head" else model)
    runner = OnnxWriter(model, data.signature).optimized(QuantizationSpec(), with_states=True).runner(1)
    features = data.task.evaluator.encode([" ".join(sentences(1 + seed % 9, seed)) for seed in range(30)])
    alone = [runner(data.signature.collate([feature]).inputs)[-1] for feature in features]
    np.testing.assert_array_equal(runner(data.signature.collate(features).inputs)[-1], np.vstack(alone))
