#!/usr/bin/env bash
# Trains a small model on two real CPU ranks, and then resumes it with the weights and the optimizer sharded.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
enter_environment .venv --editable .
run="output_dir=output/demo-$(date +%Y%m%d-%H%M%S)"
msctx launch configs/cpu.yaml --set "$run" -- examples/train.py
msctx launch configs/cpu.yaml --set "$run" --set msctx.sharding.state=zero3 --set parallel.parallel_mode=STAND_ALONE \
  -- examples/train.py 60
