"""`Trainer.compress`, against scores worked out from PaddleNLP's own models."""

import copy
import json

import datasets
import numpy as np
import paddle
import pytest
from paddle import nn
from paddlenlp import transformers
from paddlenlp.data import DataCollatorForTokenClassification
from paddlenlp.datasets import MapDataset
from seqeval.metrics import f1_score
from slimline.tools import predict
from trainers import (
    TAGS,
    Joint,
    bert,
    bert_config,
    bert_tokenizer,
    classified,
    classifier_trainer,
    logits_of,
    make_trainer,
    tags_of,
    word_lists,
)  # fmt: skip

from slimline import InputError, Trainer

DRY = {"dry_run": True}
EMBEDDINGS = {"strategy": "embeddings"}


def predicted(capsys, folder, *texts):
    capsys.readouterr()
    assert predict.main([str(folder), "--threads", "1", "--text", *texts]) == 0
    return json.loads(capsys.readouterr().out)


def state_of(trainer):
    classes = (nn.MultiHeadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer, transformers.BertModel)
    layers = trainer.model.sublayers(include_self=True)
    return {
        "weights": {name: tensor.numpy().tobytes() for name, tensor in trainer.model.state_dict().items()},
        "gradients": [(tensor.stop_gradient, tensor.grad is None) for tensor in trainer.model.parameters()],
        "layers": [(type(one), one.training, sorted(vars(one)), len(one._forward_post_hooks)) for one in layers],
        "config": trainer.model.config.to_dict(),
        "arguments": copy.deepcopy(vars(trainer.args)),
        "rows": copy.deepcopy(trainer.train_dataset),
        "classes": [dict(vars(kind)) for kind in classes],
        "modes": (paddle.in_dynamic_mode(), paddle.base.framework._dygraph_tracer()._train_mode),
        "gradients on": paddle.is_grad_enabled(),
        "flags": paddle.get_flags("FLAGS_use_stride_kernel"),
    }


def test_a_script_that_trains_saves_and_compresses(tmp_path, capsys):
    trainer = classifier_trainer(tmp_path, strategy="dynabert ptq", report_to=None)
    assert trainer.train().global_step == 2
    assert trainer.evaluate()["eval_loss"] > 0
    trainer.save_model()
    out, rows = tmp_path / "out", trainer.eval_dataset
    saved = (out / "model_state.pdparams").read_bytes()
    before = state_of(trainer)

    report = trainer.compress()

    assert state_of(trainer) == before
    assert (out / "model_state.pdparams").read_bytes() == saved
    right = [logits_of(trainer.model, row)[0].argmax() == row["labels"] for row in rows]
    assert report["original"]["score"] == pytest.approx(100 * np.mean(right))
    for name in ("model_state.pdparams", "model.json", "abs_max4_1/int8.pdiparams"):
        assert (out / "width_mult_0.5" / name).is_file()
    assert predicted(capsys, out, "anna lives in paris")["label"] in ("even", "odd")


def test_a_failed_run_changes_nothing_and_can_be_run_again(tmp_path):
    trainer = classifier_trainer(tmp_path, strategy="dynabert", width_mult_list=["3/4"])
    trainer.model.bert.pooler.training = False
    before, scores = state_of(trainer), [0.5]
    with pytest.raises(IndexError):
        trainer.compress(lambda *_: scores.pop())  # fails at the first evaluation of the student
    assert state_of(trainer) == before
    assert trainer.compress(lambda *_: 87.5)["best"]["score"] == 87.5
    assert state_of(trainer) == before


def test_multi_label_on_padded_rows_without_a_tokenizer(tmp_path):
    rows = classified(bert_tokenizer(tmp_path), label=lambda words: [float(w in words) for w in ("anna", "tom", "who")])
    padded = [{"input_ids": (row["input_ids"] + [0] * 16)[:16], "labels": row["labels"]} for row in rows]
    model = bert(num_labels=3)
    report = make_trainer(tmp_path, model, padded, {"strategy": "dynabert"}).compress()
    given, true = np.array([logits_of(model, row)[0] > 0 for row in rows]), np.array([row["labels"] for row in rows])
    assert report["metric"] == "micro_f1"
    assert report["original"]["score"] == pytest.approx(200 * (given * true).sum() / (given.sum() + true.sum()))


def test_regression_on_a_data_set_with_other_columns(tmp_path):
    tokenizer, model = bert_tokenizer(tmp_path), bert(num_labels=1)
    rows = classified(tokenizer, label=lambda words: len(words) / 2)
    table = datasets.Dataset.from_list([{**row, "text": "unused"} for row in rows]).rename_column("labels", "label")
    report = make_trainer(tmp_path, model, table, EMBEDDINGS | {"metric": "pearson"}, tokenizer=tokenizer).compress()
    values = [logits_of(model, row)[0][0] for row in rows]
    assert report["original"]["score"] == pytest.approx(100 * np.corrcoef(values, table["label"])[0, 1], abs=0.01)


def test_one_output_with_labels_0_and_1_is_two_classes(tmp_path, capsys):
    tokenizer, model = bert_tokenizer(tmp_path), bert(num_labels=1, id2label={0: "odd"})
    rows = classified(tokenizer)
    rows[0]["labels"] = -1
    report = make_trainer(tmp_path, model, rows, {"strategy": "dynabert"}, tokenizer=tokenizer).compress()
    right = [(logits_of(model, row)[0][0] > 0) == row["labels"] for row in rows[1:]]
    assert (report["metric"], report["original"]["score"]) == ("accuracy", pytest.approx(100 * np.mean(right)))
    assert predicted(capsys, tmp_path / "out", "anna").keys() == {"label", "score"}


def test_tagging_with_the_collators_own_label_padding(tmp_path, capsys):
    tokenizer, model = bert_tokenizer(tmp_path), bert("TokenClassification", num_labels=5)
    rows = classified(tokenizer, label=lambda words: [max(tag, -1) for tag in tags_of(words)])
    seen = set()

    def criterion(logits, labels):
        seen.update(labels.numpy().ravel())
        return nn.functional.cross_entropy(logits, labels, ignore_index=-1)

    parts = {"criterion": criterion, "tokenizer": tokenizer}
    parts["data_collator"] = DataCollatorForTokenClassification(tokenizer, label_pad_token_id=-1)
    trainer = make_trainer(tmp_path, model, MapDataset(rows, label_list=TAGS), {"strategy": "dynabert"}, **parts)
    report = trainer.compress()
    found = [[TAGS[tag] for tag in logits_of(model, row)[0].argmax(-1)[1:-1]] for row in rows]
    gold = [[TAGS[tag] for tag in row["labels"][1:-1]] for row in rows]
    assert 0 < report["original"]["score"] == pytest.approx(100 * f1_score(gold, found))
    assert min(seen) == -1
    assert "entities" in predicted(capsys, tmp_path / "out", "anna lives in paris")


class QuestionAnsweringTrainer(Trainer):
    def __init__(self, *arguments, eval_examples=None, post_process_function=None, **keywords):
        super().__init__(*arguments, **keywords)
        self.eval_examples, self.post_process_function = eval_examples, post_process_function


def test_question_answering_over_several_windows(tmp_path, capsys):
    tokenizer, model = bert_tokenizer(tmp_path), bert("QuestionAnswering")
    training, windows, examples = [], [], []
    for number, words in enumerate(word_lists(6)):
        starts, spans = np.cumsum([0, *(len(word) + 1 for word in words)]).tolist(), []
        for part in (range(2), range(2, len(words))):
            row = dict(tokenizer("who", " ".join(words[index] for index in part)))
            offsets = [[starts[index], starts[index + 1] - 1] for index in part]
            training.append(row | {"start_positions": 3, "end_positions": 3})
            windows.append(row | {"example_id": f"q{number}", "offset_mapping": [None] * 3 + offsets + [None]})
            first, last = (logits[3:-1] for logits in logits_of(model, row))
            pairs = [(i, j) for j in range(len(part)) for i in range(j + 1)]
            spans += [(first[i] + last[j], offsets[i][0], offsets[j][1]) for i, j in pairs]
        context, (_, start, end) = " ".join(words), max(spans)
        gold = context[start:end] if number % 2 else "nowhere"
        examples.append({"id": f"q{number}", "question": "who", "context": context, "answers": {"text": [gold]}})

    def criterion(logits, labels):
        return sum(map(nn.functional.cross_entropy, logits, labels)) / 2

    arguments = make_trainer(tmp_path, model, training, {"strategy": "dynabert"}).args
    trainer = QuestionAnsweringTrainer(
        model, criterion, arguments, None, training, datasets.Dataset.from_list(windows), tokenizer
    )
    with pytest.raises(InputError, match="eval_examples"):
        trainer.compress()
    trainer.eval_examples = datasets.Dataset.from_list(examples)
    assert trainer.compress()["original"]["scores"] == {"f1": 50, "exact_match": 50}
    assert predicted(capsys, tmp_path / "out", "who", "anna lives in paris")["answer"] in "anna lives in paris"


def joint_trainer(tmp_path, model, **options):
    tokenizer = bert_tokenizer(tmp_path)
    rows = [
        {"input_ids": tokenizer(" ".join(words))["input_ids"], "intent": len(words) % 3, "slots": tags_of(words)}
        for words in word_lists(12)
    ]

    def collate(rows):
        width = max(len(row["input_ids"]) for row in rows)
        batch = {"intent": np.array([row["intent"] for row in rows])}
        for name, filler in (("input_ids", 0), ("slots", -100)):
            batch[name] = np.array([row[name] + [filler] * (width - len(row[name])) for row in rows])
        return batch

    def criterion(logits, labels):
        intents, slots, padding, _ = logits
        assert (labels[1].numpy()[padding.numpy()] == -100).all()
        return nn.functional.cross_entropy(intents, labels[0]) + nn.functional.cross_entropy(slots, labels[1])

    options["label_names"] = ["intent", "slots"]
    table = datasets.Dataset.from_list(rows)
    return make_trainer(tmp_path, model, table, options, data_collator=collate, criterion=criterion)


def test_a_joint_model_with_its_own_score(tmp_path, capfd):
    trainer = joint_trainer(tmp_path, Joint(), strategy="dynabert ptq")

    def evaluate(given, model, loader):
        assert given is trainer and isinstance(model, nn.Layer)
        model.eval()
        right = []
        for batch in loader:
            intents, slots, padding, _ = model(batch["input_ids"], token_type_ids=None)
            right += (intents.argmax(-1) == batch["intent"]).tolist()
            right += (slots.argmax(-1) == batch["slots"])[~padding].tolist()
        model.train()
        print("my own line")
        return 1 + np.mean(right)

    with pytest.raises(InputError, match="pass custom_evaluate"):
        trainer.compress()
    report = trainer.compress(evaluate)
    shown = capfd.readouterr().out
    assert "my own line" in shown and "lets it fall by 0.01" in shown
    assert report["original"]["score"] == pytest.approx(
        100 * evaluate(trainer, trainer.model, trainer.get_eval_dataloader())
    )
    config = json.loads((tmp_path / "out" / "best" / "config.json").read_text())
    assert config["outputs"] == {"logits_0": "class", "logits_1": "token"}


def test_the_task_follows_the_class_and_not_its_name(tmp_path):
    class Renamed(transformers.BertForSequenceClassification):
        pass

    class JointForSequenceClassification(Joint):
        pass

    tokenizer = bert_tokenizer(tmp_path)
    trainer = make_trainer(tmp_path, Renamed(bert_config()), classified(tokenizer), DRY, tokenizer=tokenizer)
    assert trainer.compress()["task"] == "sequence_classification"
    assert joint_trainer(tmp_path, JointForSequenceClassification(), **DRY).compress(lambda *_: 1)["task"] == "custom"


def test_a_model_that_reads_its_padding_is_refused(tmp_path):
    class Pooled(Joint):
        def forward(self, input_ids):
            return self.intent(self.bert(input_ids)[0].mean(axis=1))

    with pytest.raises(InputError, match="depends on a batch's padding"):
        joint_trainer(tmp_path, Pooled()).compress(lambda *_: 1)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("eval_dataset", None, "no eval_dataset"),
        ("train_dataset", None, "no train_dataset"),
        ("eval_dataset", {"a": []}, "no rows to index"),
        ("eval_dataset", [{"input_ids": [2, 9, 3], "labels": 7}], "the label 7"),
        ("data_collator", list, "must return a dict"),
        ("data_collator", lambda _: {"input_ids": [[0, 2, 3]], "attention_mask": [[0, 1, 1]]}, "pad on the right"),
    ],
)
def test_unusable_data_is_refused(tmp_path, name, value, message):
    trainer = classifier_trainer(tmp_path)
    setattr(trainer, name, value)
    with pytest.raises(InputError, match=message):
        trainer.compress()


def test_a_score_must_be_one_number(tmp_path):
    with pytest.raises(InputError, match="one finite number"):
        classifier_trainer(tmp_path).compress(lambda *_: {"accuracy": 1})
