"""`best/` as other people's code calls it: padded on the left, in any batch, and decoded from every sub-word."""

import numpy as np
import pytest
from jobs import dev_features, make_data, sentences, write_sentiment
from runs import QUICK_GRID, compress
from scipy.special import softmax
from tiny import encode, tiny_model, write_checkpoint
from tokenizer_kinds import KINDS, word_piece

from compression_core import Feature, Output
from compression_core.models.source import open_source
from compression_core.quantization.spec import QuantizationSpec
from slimline.data.subwords import find_subwords, with_every_word_read
from slimline.export.exporter import ModelExporter
from slimline.export.paddle_graph import predictor_runner
from slimline.runtime.session import OnnxRunner

TAGS = (Output("logits", "token"),)


def assert_left_padding_changes_nothing(runner, inputs):
    real = inputs["attention_mask"] > 0
    left = {
        name: np.array([np.roll(row, (~mask).sum()) for row, mask in zip(rows, real, strict=True)])
        for name, rows in inputs.items()
    }
    assert not left["attention_mask"][:, 0].all()
    for found, wanted in zip(runner(left), runner(inputs), strict=True):
        if found.shape[:2] == real.shape:
            found, wanted = found[left["attention_mask"] > 0], wanted[real]
        np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "head", "dtype"),
    [
        ("bert", "SequenceClassification", "int64"),
        ("roberta", "TokenClassification", "int32"),
        ("distilbert", "QuestionAnswering", "int64"),
    ],
)
def test_every_graph_reads_a_batch_that_is_padded_on_the_left(tmp_path, family, head, dtype):
    model = tiny_model(tmp_path, family, head)
    data = make_data(model, input_dtype=dtype)
    exporter = ModelExporter(model, data, dev_features(data))
    optimized, baseline = (
        exporter.save(tmp_path / "model", QuantizationSpec()).runner,
        exporter.writer.baseline().runner(1),
    )
    for runner in optimized, baseline, predictor_runner(tmp_path / "model", dtype, 1):
        assert_left_padding_changes_nothing(runner, data.signature.collate(dev_features(data)).inputs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"activation_quantize_type": "abs_max"}, marks=pytest.mark.slow),
        pytest.param({"exported": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_rows_logits_in_int8_do_not_depend_on_the_rest_of_its_batch(tmp_path, options):
    given = {"model_name_or_path": write_checkpoint(tmp_path / "model"), "max_metric_drop": 100, **QUICK_GRID}
    given |= {"train_file": write_sentiment(tmp_path / "train.tsv", 100), "strategy": "ptq", "max_logit_error": 9}
    if "exported" in options:
        compress("seq-cls", tmp_path / "float", **given)
        options = {"input_infer_model_path": tmp_path / "float/model"}
    report = compress("seq-cls", tmp_path / "out", **given, **options)
    inputs = encode(open_source(str(tmp_path / "model")), sentences(24))
    for candidate in report["candidates"]:
        runner = OnnxRunner(tmp_path / "out" / candidate["path"], 1)
        pairs = [runner({name: rows[[0, other]] for name, rows in inputs.items()})[0][0] for other in range(24)]
        np.testing.assert_allclose(pairs, [runner(inputs)[0][0]] * 24, atol=1e-5)
        assert_left_padding_changes_nothing(runner, inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_a_later_sub_word_is_one_that_continues_from_a_letter(kind):
    tokenizer, text = kind(), " ada xyz-uv, 北京 cat"
    encoding = tokenizer.encode(text)
    subwords = find_subwords(tokenizer, TAGS, [])
    later = subwords.later(encoding.ids)
    starts = {text[start:end].strip()[:1] for (start, end), on in zip(encoding.offsets, later, strict=True) if not on}
    assert starts == {"", *"ax-u,北京c"}
    feature = Feature(0, {"input_ids": encoding.ids}, read=[1])
    fitted = np.flatnonzero(~later | (kind is not word_piece))[1:-1]
    assert with_every_word_read(feature, subwords).read == fitted.tolist()
    assert find_subwords(tokenizer, TAGS, [Feature(0, feature.inputs)]) is None  # that task reads them all


def test_a_pruned_taggers_later_sub_words_carry_on_the_tag_of_the_first(tmp_path):
    labels = ("O", "I-X", "B-X", "I-Y", "B-Y")
    model = write_checkpoint(tmp_path / "model", head="TokenClassification", labels=labels)
    (tmp_path / "text.txt").write_text("\n".join(f"{text} zyx{len(text)}" for text in sentences(200)))
    options = {"train_file": tmp_path / "text.txt", "strategy": "prune", "max_metric_drop": 100, "max_seq_length": 64}
    best = compress("token-cls", tmp_path / "out", model_name_or_path=model, **options)["best"]
    assert 0 < best["joined_drop"] <= 100
    source = open_source(str(model))
    inputs = encode(source, [f"{text} qwerty asdf the zxc" for text in sentences(12, seed=3)])
    runner = OnnxRunner(tmp_path / "out/best/model.onnx", 1)
    (served,), (raw,) = runner(inputs), OnnxRunner(tmp_path / "out" / best["path"], 1)(inputs)
    seen, first = set(), None
    for ids, probabilities, own in zip(inputs["input_ids"], softmax(served, -1), raw.argmax(-1), strict=True):
        for token, found, tag in zip(map(source.tokenizer.id_to_token, ids), probabilities, own, strict=True):
            if token.startswith("##"):
                assert labels[found.argmax()] == labels[first.argmax()].replace("B-", "I-")
                assert found.max() < first.max()
                seen.add(labels[first.argmax()][0])
            else:
                first = found
                assert token == "[PAD]" or first.argmax() == tag
    assert "B" in seen
    assert_left_padding_changes_nothing(runner, inputs)
