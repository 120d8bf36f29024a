import numpy as np
import paddle
import pytest
from jobs import assert_equal, dev_batch, logits_of, make_data
from paddle import nn
from paddlenlp.transformers import BertConfig, BertModel, ErnieConfig, ErnieModel
from tiny import tiny_model

from compression_core import Head
from compression_core.errors import CheckError
from compression_core.models.adoption import adopt_network
from compression_core.models.encoder import Encoder
from compression_core.models.encoder_config import EncoderConfig
from compression_core.models.model import load_weights, set_training, weights_of

SIZES = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
IDS = np.array([[2, 5, 6, 7, 3], [2, 9, 3, 0, 0]])


def both(network):
    set_training(network, False)
    return network, adopt_network(network, Head("Bare")).network


@pytest.mark.parametrize("pre_norm", [False, True])
def test_the_encoder_equals_paddles_own_at_real_positions(pre_norm):
    layer = nn.TransformerEncoderLayer(16, 4, 24, activation="relu", normalize_before=pre_norm)
    theirs = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16) if pre_norm else None)
    ours = Encoder(EncoderConfig(16, 4, (4, 4), (24, 24), "relu", 1e-5, pre_norm, pre_norm))
    load_weights(ours, weights_of(theirs))
    source, mask = paddle.randn([2, 5, 16]), paddle.to_tensor(np.float32(IDS == 0)[:, None, None] * -1e4)
    set_training(theirs, False)
    set_training(ours, False)
    assert_equal(ours(source, mask).numpy()[IDS != 0], theirs(source, mask).numpy()[IDS != 0])


def test_hidden_states_and_attentions_are_handed_back():
    theirs, ours = (
        network(paddle.to_tensor(IDS), output_hidden_states=True, output_attentions=True, return_dict=True)
        for network in both(BertModel(BertConfig(**SIZES)))
    )
    assert len(ours.hidden_states) == 3
    for found, expected in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        assert_equal(found.numpy()[IDS != 0], expected.numpy()[IDS != 0])
    assert_equal(ours.attentions[1].numpy()[0], theirs.attentions[1].numpy()[0])


def test_positions_task_types_embeddings_and_caches_pass_through():
    paddle.seed(0)
    inputs = {
        "inputs_embeds": paddle.randn([2, 5, 16]),
        "position_ids": paddle.to_tensor(IDS + 1),
        "task_type_ids": paddle.to_tensor(IDS % 2),
        "attention_mask": paddle.to_tensor(np.hstack([np.ones((2, 3), np.int64), IDS != 0])),
        "past_key_values": [(paddle.randn([2, 4, 3, 4]), paddle.randn([2, 4, 3, 4])) for _ in range(2)],
    }
    networks = both(ErnieModel(ErnieConfig(**SIZES, use_task_id=True)))
    theirs, ours = (network(**inputs, use_cache=True, return_dict=True) for network in networks)
    assert_equal(ours.last_hidden_state.numpy()[IDS != 0], theirs.last_hidden_state.numpy()[IDS != 0])
    assert_equal(ours.past_key_values[1][0].numpy()[0], theirs.past_key_values[1][0].numpy()[0])


@pytest.mark.parametrize("family", ["bert", "roberta"])  # pad ids 0 and 1
def test_padding_changes_no_real_logit(tmp_path, family):
    model = tiny_model(tmp_path, family, "TokenClassification")
    data = make_data(model)
    assert_equal(logits_of(data, model, 16), logits_of(data, model, 1))
    inputs = dev_batch(data).inputs
    real = inputs["attention_mask"] == 1
    assert_equal(model({"input_ids": inputs["input_ids"]})[0][real], model(inputs)[0][real])  # the mask from the pad id


def test_long_rows_attend_without_padding_to_the_same_logits_and_gradients(tmp_path, monkeypatch):
    model, results = tiny_model(tmp_path, head="TokenClassification"), []
    batch = dev_batch(make_data(model))
    for least in 1, 1000:
        monkeypatch.setattr("compression_core.models.encoder.UNPADDED_FROM", least)
        (logits,) = (copy := model.copy()).forward(batch.inputs)
        logits[paddle.to_tensor(batch.real)].square().mean().backward()
        results.append([logits.numpy()[batch.real], *(weight.grad.numpy() for weight in copy.encoder.parameters())])
    for found, expected in zip(*results, strict=True):
        assert_equal(found, expected)


def test_computing_only_the_first_position_is_exact(tmp_path):
    model = tiny_model(tmp_path)
    data = make_data(model)
    assert_equal(logits_of(data, model), logits_of(data, model.at_every_position))


def test_a_missing_extra_or_misshapen_weight_is_an_error():
    layer = nn.Linear(2, 3)
    weights = weights_of(layer)
    for odd in ({"bias": weights["bias"]}, weights | {"more": weights["bias"]}, weights | {"bias": np.zeros(4)}):
        with pytest.raises(CheckError):
            load_weights(layer, odd)
