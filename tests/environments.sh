#!/usr/bin/env bash
# Install the programs that some tests compare with, each apart from the rest, under .venv. Without one, its tests skip.
set -euo pipefail
cd "$(dirname "$0")/.."
export PIP_COMPILE=0 # which would take most of the time
.venv/bin/python -m venv .venv/peers # the light install with the newest tokenizers, and OpenVINO
pip=(.venv/peers/bin/python -m pip --quiet --disable-pip-version-check)
"${pip[@]}" install -r requirements-peers.txt tokenizers==1.0.1
.venv/bin/python -m venv --without-pip .venv/loaders
"${pip[@]}" --python .venv/loaders/bin/python install \
  torch==2.13.0 transformers==4.57.6 optimum-onnx==0.1.0 onnxruntime==1.32.0 sentence-transformers==5.7.0 peft==0.22.0 \
  sentencepiece==0.2.3
# These two go on PYTHONPATH: before .venv/loaders, and before .venv.
"${pip[@]}" install --upgrade --target .venv/transformers5 transformers==5.27.1
"${pip[@]}" install --upgrade --target .venv/oldest --no-deps onnxruntime==1.19.0 tokenizers==0.20.0 numpy==2.4.6
if command -v npm >/dev/null; then
  npm install --silent --prefix .venv/web --ignore-scripts onnxruntime-web@1.31.1
fi
