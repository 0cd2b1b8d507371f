# Sourced by the scripts beside it: enters a virtual environment that has msctx, and makes it on first use.
#   enter_environment FOLDER PIP_ARGUMENT...
enter_environment() {
  local folder=$1 python=${PYTHON:-python3}
  shift
  local wanted
  wanted="$* $(cksum pyproject.toml)"
  if [[ ! -f $folder/installed || $(<"$folder/installed") != "$wanted" ]]; then
    [[ $* == *./light* ]] || "$python" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' || {
      echo "MindSpore needs Python 3.10 to 3.12; name one, as in PYTHON=python3.11 $0" >&2
      exit 1
    }
    echo "making $folder; with MindSpore, that takes some minutes" >&2
    "$python" -m venv "$folder"
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
    echo "$wanted" >"$folder/installed"
  fi
  export PATH="$PWD/$folder/bin:$PATH"
}
