#!/usr/bin/env bash
# The boot command of a ModelArts training job with a custom image. It runs once on each node.
set -e
source "${CANN_ENV:-/usr/local/Ascend/ascend-toolkit/set_env.sh}"
exec msctx launch job.yaml -- train.py
