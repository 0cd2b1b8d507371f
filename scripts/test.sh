#!/usr/bin/env bash
# Lint, types, the import contract and the tests. Arguments go to pytest.
# With MINDSPORE=2.7 (or another release) it tests on that release, without MindFormers, which needs 2.9.
# With MINDFORMERS=1.6 (to 2.1) it tests only the work with that release, on the MindSpore that it asks for.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
if [[ ${MINDFORMERS:-} == 2.* ]]; then
  # It asks for a MindSpore and a hyper-parallel that are not on PyPI, so it gets the dependencies of 1.9.
  enter_environment ".venv-mindformers-$MINDFORMERS" --editable '.[test]' 'mindformers==1.9.*'
  pip install --quiet --disable-pip-version-check --no-deps "mindformers==$MINDFORMERS.*" 'mindspore==2.10.*'
  exec pytest -m "slow or not slow" tests/runtime/test_releases.py tests/{dialects,rules}/test_pynative.py tests/authoring/test_migrate.py "$@"
elif [[ -n ${MINDFORMERS:-} ]]; then
  enter_environment ".venv-mindformers-$MINDFORMERS" --editable '.[test]' "mindformers==$MINDFORMERS.*"
  exec pytest -m "slow or not slow" tests/runtime/test_releases.py "$@"
elif [[ -n ${MINDSPORE:-} ]]; then
  enter_environment ".venv-$MINDSPORE-$(basename "${PYTHON:-python3}")" --editable '.[test]' "mindspore==$MINDSPORE.*"
else
  enter_environment .venv-test --editable '.[test]' 'mindformers==1.9.*'
  # Other people's models, for the sharding tests. Their own requirements would bring a second OpenCV.
  pip show --quiet mindone 2>/dev/null ||
    pip install --quiet --disable-pip-version-check --no-deps mindone==0.5.0 mindcv==0.3.0 diffusers==0.35.2
fi
ruff check .
ruff format --check .
mypy
lint-imports
python -m compileall -q msctx # the tests start it hundreds of times, perhaps under PYTHONDONTWRITEBYTECODE
exec pytest --numprocesses 2 --dist worksteal "$@"
