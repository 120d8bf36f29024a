#!/usr/bin/env bash
# Install Slimline, then compress a real sentiment model on the sample sentences. Options are passed on.
set -euo pipefail
cd "$(dirname "$0")"
./install.sh
sample=tasks/sequence_classification/sample
.venv/bin/python tasks/sequence_classification/compress_seq_cls.py \
  --model_name_or_path distilbert/distilbert-base-uncased-finetuned-sst-2-english \
  --train_file $sample/train.tsv --dev_file $sample/dev.tsv \
  --time_budget 5m \
  --output_dir out/quickstart "$@"
