#!/usr/bin/env bash
# Trains a small model on two real CPU ranks.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
enter_environment .venv --editable .
exec msctx launch configs/cpu.yaml -- examples/train.py
