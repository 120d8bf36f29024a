"""Print the first output of each ONNX file that is named, for the inputs on standard input."""

import json
import os
import sys

import numpy as np

os.environ["CI"] = "true"  # no usage statistics
import openvino

feed, core = {name: np.array(rows) for name, rows in json.load(sys.stdin).items()}, openvino.Core()
models = [core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}) for path in sys.argv[1:]]
print(json.dumps([model({i.any_name: feed[i.any_name] for i in model.inputs})[0].tolist() for model in models]))
