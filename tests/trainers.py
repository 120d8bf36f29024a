"""Tiny PaddleNLP models and tokenised data, put together as the users of its trainer do."""

import random

import datasets
import paddle
import tiny
from paddle import nn
from paddlenlp import transformers

from slimline import CompressionArguments, Trainer

QUICK = {"threads": 1, "algo_list": ["abs_max"], "batch_size_list": [4], "max_steps": 2, "width_mult_list": ["1/2"]}
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
TAGGED = {"anna": 1, "tom": 2, "paris": 3, "london": 4}


def bert_config(**settings):
    paddle.seed(0)
    return transformers.BertConfig(
        vocab_size=len(tiny.vocabulary()), hidden_size=32, num_hidden_layers=2, num_attention_heads=4,
        intermediate_size=64, initializer_range=0.2, **settings,
    )  # fmt: skip


def bert(head="SequenceClassification", **settings):
    return getattr(transformers, f"BertFor{head}")(bert_config(**settings))


def bert_tokenizer(folder):
    (folder / "vocab.txt").write_text("\n".join(tiny.vocabulary()) + "\n")
    return transformers.BertTokenizer(str(folder / "vocab.txt"))


def word_lists(count, seed=0):
    chance = random.Random(seed)
    return [chance.choices([*tiny.WORDS[-20:], *TAGGED], k=chance.randint(3, 9)) for _ in range(count)]


def classified(tokenizer, count=16, label=lambda words: len(words) % 2):
    return [{**tokenizer(" ".join(words)), "labels": label(words)} for words in word_lists(count)]


def tags_of(words):
    return [-100, *(TAGGED.get(word, 0) for word in words), -100]


def others(rows):
    """Return the rows with another first word, so that none of them is scored on."""

    def changed(row):
        first, word, *rest = row["input_ids"]
        return {**row, "input_ids": [first, word - 1, *rest]}

    return rows.map(changed) if isinstance(rows, datasets.Dataset) else [changed(row) for row in rows]


def make_trainer(tmp_path, model, rows, options=None, **parts):
    settings = {**QUICK, "output_dir": str(tmp_path / "out"), "report_to": ["none"], **(options or {})}
    data = {"train_dataset": others(rows), "eval_dataset": rows}
    return Trainer(model, args=CompressionArguments(**settings), **data | parts)


def classifier_trainer(tmp_path, **options):
    tokenizer = bert_tokenizer(tmp_path)
    model = bert(id2label={0: "even", 1: "odd"})
    rows, criterion = classified(tokenizer), nn.CrossEntropyLoss()
    return make_trainer(tmp_path, model, rows, options, tokenizer=tokenizer, criterion=criterion)


def logits_of(model, row):
    """Return the outputs of PaddleNLP's own model on one unpadded row."""
    model.eval()
    inputs = {name: paddle.to_tensor([row[name]]) for name in ("input_ids", "token_type_ids") if name in row}
    result = model(**inputs)
    model.train()
    return [part.numpy()[0] for part in (result if isinstance(result, tuple) else (result,))]


class Joint(nn.Layer):
    """An intent and slot model that takes no mask, and returns more than logits."""

    def __init__(self):
        super().__init__()
        self.bert, self.intent, self.slots = transformers.BertModel(bert_config()), nn.Linear(32, 3), nn.Linear(32, 5)

    def forward(self, input_ids, token_type_ids=None):
        states, pooled = self.bert(input_ids, token_type_ids)
        return self.intent(pooled), self.slots(states), input_ids == 0, pooled
