"""Print the accuracy of a best/ folder on a TSV file, with only what a serving machine has."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

folder, data = map(Path, sys.argv[1:])
config = json.loads((folder / "config.json").read_text())
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
tokenizer.enable_truncation(config["max_seq_length"], direction=config.get("truncation_side", "right"))
tokenizer.enable_padding(pad_id=config["pad_token_id"])
session = onnxruntime.InferenceSession(folder / "model.onnx")
rows = [line.split("\t") for line in data.read_text().splitlines()[1:]]
fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
right = 0
for start in range(0, len(rows), 20):
    texts, labels = zip(*rows[start : start + 20], strict=True)
    encodings = tokenizer.encode_batch(texts)
    feed = {given.name: np.array([getattr(e, fields[given.name]) for e in encodings]) for given in session.get_inputs()}
    for best, label in zip(session.run(["logits"], feed)[0].argmax(axis=1), labels, strict=True):
        right += label in (str(best), config["id2label"][str(best)].lower())
print(100 * right / len(rows))
