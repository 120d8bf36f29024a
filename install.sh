#!/usr/bin/env bash
# Install Slimline and its test tools into .venv, or into the folder that is given.
set -euo pipefail
cd "$(dirname "$0")"
venv=${1:-.venv}

python=
for candidate in python3 python3.12 python3.11 python; do
  if "$candidate" -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null; then
    python=$candidate
    break
  fi
done
if [ -z "$python" ]; then
  echo "error: Slimline needs Python 3.11 or 3.12 on the PATH" >&2
  exit 2
fi

# Paddle links against the system's OpenMP library, which small Linux images leave out.
if ! "$python" -c 'import ctypes; ctypes.CDLL("libgomp.so.1")' 2>/dev/null; then
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq && apt-get install -qq -y libgomp1
  else
    echo "error: Paddle needs libgomp; run 'sudo apt-get install libgomp1' or 'sudo dnf install libgomp'" >&2
    exit 2
  fi
fi

echo "Installing into $venv; this takes about two minutes and 2.2 GB."
"$python" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check -r requirements-dev.txt
