"""`best/` in other people's loaders and runtimes, and on the oldest and the newest versions that the docs name."""

import json
import os
import re
import subprocess

import numpy as np
import onnx
import pytest
from jobs import ROOT, dev_batch, dev_features, make_data, sentences
from peers import assert_same_answers, environment, hugging_face, python
from runs import compress, predict
from tiny import CLASSES, tiny_model, write_checkpoint
from tokenizers import processors

from compression_core.batches import text_batches
from compression_core.pruning.pruner import Pruner
from compression_core.quantization.ptq import quantize
from slimline.export.exporter import ModelExporter
from slimline.export.served import write_served
from slimline.runtime.profile import milliseconds_by_operator
from slimline.runtime.session import LEAST_RUNTIME, OnnxRunner

SCRIPTS = ROOT / "tests/peer_scripts"
slow = pytest.mark.slow


def words(examples):
    return [word for parts in examples for word in ("--text", *parts)]


def operators(graph):
    inner = (operators(attribute.g) for node in graph.node for attribute in node.attribute)
    return {(node.domain, node.op_type) for node in graph.node}.union(*inner)


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    """Portable graphs with static scales and token pruning, and with dynamic scales; then a batch for them."""
    folder, paths = tmp_path_factory.mktemp("portable"), []
    for head, algorithm in ("TokenClassification", "mse"), ("SequenceClassification", None):
        model = tiny_model(folder, head=head, layers=3)
        data, batches = make_data(model, portable=True), text_batches(model, sentences(40))
        model = Pruner(model, data.task.outputs, batches).prune({}, token_shares={1: 0.7} if algorithm else None)
        ModelExporter(model, data, dev_features(data)).save(folder / head, quantize(model, batches, algorithm), 0.01)
        paths.append(folder / f"{head}.onnx")
    return paths, dev_batch(data, slice(16))


def test_a_portable_graph_has_standard_operators_and_still_runs_on_integer_kernels(portable, cascade, tmp_path):
    paths, batch = portable
    for path in *paths, cascade / "best/model.onnx":
        model = onnx.load(path)
        onnx.checker.check_model(model)
        assert (
            {domain for domain, _ in operators(model.graph)} == {entry.domain for entry in model.opset_import} == {""}
        )
        assert {("", "QuantizeLinear"), ("", "DequantizeLinear")} <= operators(model.graph)
        assert "MatMulIntegerToFloat" in milliseconds_by_operator(path, [batch], 1, tmp_path)


@slow
@pytest.mark.parametrize("runtime", ["OpenVINO", "onnxruntime-web"])
def test_a_portable_graph_gives_the_same_in_other_runtimes(portable, cascade, runtime):
    paths, batch = [*portable[0], cascade / "best/model.onnx"], portable[1]
    given = json.dumps({name: rows.tolist() for name, rows in batch.inputs.items()})
    if runtime == "OpenVINO":
        printed = python("peers", SCRIPTS / "in_openvino.py", *paths, given=given)
    else:
        variables = os.environ | {"NODE_PATH": str(environment("web") / "node_modules")}
        command = ["node", SCRIPTS / "in_the_browser.js", *paths]
        printed = subprocess.run(
            command, input=given, env=variables, stdout=subprocess.PIPE, text=True, check=True
        ).stdout
    for path, found in zip(paths, json.loads(printed), strict=True):
        (wanted,) = OnnxRunner(path, 1)(batch.inputs)
        errors = np.abs(np.reshape(found, wanted.shape) - wanted)
        assert np.quantile(errors[batch.real] if wanted.ndim > 2 else errors, 0.9) < 0.02 * wanted.std(), path


@pytest.mark.parametrize("family", CLASSES)
def test_the_tokenizer_is_saved_under_the_class_that_changes_nothing(tmp_path, family):
    model = tiny_model(tmp_path, family)
    write_served(tmp_path, make_data(model), model.source)
    config, settings = (json.loads((tmp_path / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    assert (config["model_type"], config["architectures"]) == (family, [f"{CLASSES[family]}ForSequenceClassification"])
    assert (settings["tokenizer_class"], settings["model_input_names"]) == ("PreTrainedTokenizerFast", config["inputs"])
    assert model.source.tokenizer.token_to_id(settings["pad_token"]) == config["pad_token_id"]


def test_a_tokenizer_that_adds_only_its_first_token_is_saved(tmp_path):
    model = tiny_model(tmp_path)
    model.source.tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    write_served(tmp_path, make_data(model), model.source)
    assert json.loads((tmp_path / "special_tokens_map.json").read_text())["cls_token"] == "[CLS]"


@slow
def test_optimum_and_sentence_transformers_give_what_predict_does(cascade, text, tmp_path, capsys):
    options = {"strategy": "embeddings", "max_metric_drop": 100, "max_eval_samples": 20, "threads": 1}
    texts, pairs = [[line] for line in sentences(6, 4)], [*zip(sentences(6, 5), sentences(6, 6), strict=True)]
    (tmp_path / "pairs.tsv").write_text("\n".join(["text\ttext_pair", *map("\t".join, pairs)]))
    folders = [cascade / "best"]
    for family, more in ("ernie", {"input_dtype": "int32"}), ("electra", {}), ("xlm-roberta", {}):
        model = write_checkpoint(tmp_path / family, family)
        compress("seq-cls", tmp_path / f"{family}_out", model_name_or_path=model, dev_file=text, **options, **more)
        folders.append(tmp_path / f"{family}_out/best")
    config = (ranker := write_checkpoint(tmp_path / "ranker", labels=("LABEL_0",))) / "config.json"
    activation = {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Tanh"}
    config.write_text(json.dumps(json.loads(config.read_text()) | activation))
    compress("seq-cls", tmp_path / "ranked", model_name_or_path=ranker, dev_file=tmp_path / "pairs.tsv", **options)
    (code,) = re.findall(r"```python\n(.*?)```", (cascade / "best/README.md").read_text(), re.S)

    (short,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)

    *results, scored, activated, printed, printed_short = hugging_face(
        *(["onnx_pipeline", folder, "SequenceClassification", texts] for folder in folders),
        ["onnx_pipeline", tmp_path / "ranked/best", "SequenceClassification", pairs],
        ["cross_encoder", tmp_path / "ranked/best", pairs, "onnx"],
        ["run_code", code, cascade],
        ["run_code", short, cascade.parent],
    )
    for folder, found in zip(folders, results, strict=True):
        assert_same_answers("SequenceClassification", found, predict(capsys, folder, *words(texts)))
    ours = predict(capsys, tmp_path / "ranked", *words(pairs))
    assert [answer["score"] for answer in scored] == pytest.approx([answer["score"] for answer in ours], abs=1e-4)
    assert activated == pytest.approx(np.tanh([answer["value"] for answer in ours]), abs=1e-4)
    assert predict(capsys, cascade, "--text", "Some text.")[0]["label"] in printed
    assert predict(capsys, cascade, "--text", "A warm and clever film.")[0]["label"] in printed_short
    assert len(code.splitlines()) == 5


@pytest.mark.parametrize(("name", "before"), [(None, "oldest"), ("peers", None)])
def test_the_serving_pages_code_runs_on_the_oldest_and_the_newest_versions(
    cascade, portable, pruned, capsys, name, before
):
    page = (ROOT / "docs/serving.md").read_text()
    (code,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "InferenceSession" in code)
    code += '\n(empty,) = session.run(["logits"], {name: rows[:0] for name, rows in feed.items()})'
    code += "\nprint(empty.shape, onnxruntime.__version__)"
    texts = "A warm and clever film.", "Two hours I will not get back."
    for run in cascade, pruned:
        labels, empty = python(name, "-c", code, before=before, cwd=run).splitlines()
        assert labels == str([answer["label"] for answer in predict(capsys, run, *words(zip(texts)))])
        assert empty.startswith("(0, 2)")
    assert name or (empty.endswith(LEAST_RUNTIME) and f"`onnxruntime` {LEAST_RUNTIME.removesuffix('.0')} " in page)
