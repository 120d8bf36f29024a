"""Live networks, as the PaddleNLP-style trainer hands them over."""

from dataclasses import replace

import numpy as np
import paddle
import pytest
import tiny
from paddle import nn
from paddlenlp import transformers

from compression_core.errors import InputError
from compression_core.models.checkpoint import restore_checkpoint, save_checkpoint
from compression_core.models.loading import adopt_network, load_model
from compression_core.models.model import evaluation_mode, weights_of
from compression_core.models.source import open_source
from compression_core.task import Head

HEAD = Head("SequenceClassification", ("negative", "positive"))
IDS = np.array([[2, 31, 36, 17, 3], [2, 40, 3, 0, 0]])


def paddlenlp_config(classes):
    return getattr(transformers, f"{classes}Config")(
        vocab_size=len(tiny.vocabulary()), hidden_size=32, embedding_size=16, num_hidden_layers=2,
        num_attention_heads=4, intermediate_size=64, initializer_range=0.2,
    )  # fmt: skip


class MeanPooled(nn.Layer):
    """It has the weight names of PaddleNLP's classifier, but not its arithmetic."""

    def __init__(self):
        super().__init__()
        self.ernie, self.classifier = transformers.ErnieModel(paddlenlp_config("Ernie")), nn.Linear(32, 2)

    def forward(self, input_ids, token_type_ids=None):
        return self.classifier(self.ernie(input_ids, token_type_ids)[0][:, :3].mean(axis=1))


class FromScratch(nn.Layer):
    def __init__(self, activation="relu", layer=nn.TransformerEncoderLayer, **settings):
        super().__init__()
        self.words, self.out = nn.Embedding(50, 16, padding_idx=0), nn.Linear(16, 2)
        first = layer(16, 2, 24, activation=activation, normalize_before=True, **settings)
        self.stack = nn.TransformerEncoder(first, 2, nn.LayerNorm(16))

    def forward(self, input_ids):
        return self.out(self.stack(self.words(input_ids), (input_ids != 0).unsqueeze([1, 2]))[:, 0])


def assert_same_logits(model, network):
    inputs = {"input_ids": IDS, "attention_mask": (IDS > 0).astype("int64"), "token_type_ids": 0 * IDS}
    inputs = {name: inputs[name] for name in model.source.input_names}
    with evaluation_mode(network):
        wanted = network(**{name: paddle.to_tensor(array) for name, array in inputs.items()})
    np.testing.assert_allclose(model(inputs)[0], wanted.numpy(), atol=2e-5)


@pytest.mark.parametrize("classes", ["Bert", "DistilBert", "Roberta", "Ernie", "Electra", "TinyBert"])
def test_a_paddlenlp_model_is_copied_saved_and_reloaded(tmp_path, classes):
    network = getattr(transformers, f"{classes}ForSequenceClassification")(paddlenlp_config(classes))
    (tmp_path / "vocab.txt").write_text("\n".join(tiny.vocabulary()))
    tokenizer = transformers.BertTokenizer(str(tmp_path / "vocab.txt"), do_lower_case=False)
    before, layers = weights_of(network), network.sublayers()
    model = adopt_network(network, HEAD, tokenizer)
    assert_same_logits(model, network)
    np.testing.assert_equal(weights_of(network), before)
    assert network.sublayers() == layers
    assert all(layer.training for layer in layers)
    text = "a Great film, tom's"
    assert model.source.tokenizer.encode(text).ids == tokenizer(text)["input_ids"]
    save_checkpoint(model, tmp_path)
    assert_same_logits(load_model(open_source(str(tmp_path)), HEAD), network)


def test_a_wrapper_is_never_reloaded_as_paddlenlps_class(tmp_path):
    network = MeanPooled()
    tokenizer = open_source(str(tiny.write_checkpoint(tmp_path / "tiny"))).tokenizer
    model = adopt_network(network, HEAD, tokenizer)
    assert model.source.input_names == ("input_ids", "token_type_ids")
    assert_same_logits(model, network)
    save_checkpoint(model, tmp_path)
    assert open_source(str(tmp_path)).head_kind == "MeanPooled"


@pytest.mark.parametrize("settings", [{}, {"activation": "gelu", "bias_attr": False}])
def test_a_pre_norm_network_of_no_family(settings):
    network = FromScratch(**settings)
    model = adopt_network(network, HEAD)
    assert (model.config.pre_norm, model.config.final_norm, model.source.tokenizer) == (True, True, None)
    assert (model.network.words._padding_idx, network.words._padding_idx) == (None, 0)
    assert_same_logits(model, network)
    assert model.source.fingerprint() != adopt_network(FromScratch(**settings), HEAD).source.fingerprint()


def test_a_checkpoint_is_restored_into_its_own_class(tmp_path):
    model = adopt_network(FromScratch(), HEAD)
    weights = {name: array for name, array in weights_of(model.encoder).items() if "layers.1" not in name}
    shallow = model.with_encoder(replace(model.config, heads=(2,), neurons=(24,)), weights)
    save_checkpoint(shallow, tmp_path)
    restored = restore_checkpoint(adopt_network(FromScratch(), HEAD), tmp_path)
    assert restored.config == shallow.config
    assert_same_logits(restored, shallow.network)


def test_a_network_with_our_stack_is_just_copied(tmp_path):
    model = tiny.tiny_model(tmp_path, "distilbert")
    again = adopt_network(model.network, model.head, model.source.tokenizer)
    assert again.encoder is not model.encoder
    assert (again.source.family, again.source.input_names) == (model.source.family, model.source.input_names)
    assert_same_logits(again, model.network)


class Doubling(nn.TransformerEncoderLayer):
    def forward(self, src, *arguments, **keywords):
        return super().forward(2 * src, *arguments, **keywords)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 2), "0 encoders"),
        (lambda: nn.LayerList([FromScratch(), FromScratch()]), "2 encoders"),
        (lambda: FromScratch("tanh"), '"tanh" is not supported'),
        (lambda: FromScratch(layer=Doubling), "computes something that Paddle's own does not"),
    ],
)
def test_an_encoder_that_ours_cannot_replace_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        adopt_network(make(), HEAD)
