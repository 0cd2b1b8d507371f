#!/usr/bin/env bash
# Lint, and the quick tests that need no MindSpore, in a small environment of their own. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
enter_environment .venv-quick --editable ./light hypothesis jsonschema pytest pytest-xdist ruff
ruff check .
ruff format --check .
exec pytest --numprocesses 2 -m "quick and not slow" --ignore tests/sharding --ignore-glob 'tests/runtime/*.py' --ignore tests/run/launch "$@"
