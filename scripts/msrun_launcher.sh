#!/usr/bin/env bash
# `msctx launch` behind the positional arguments of MindFormers' script of this name.
set -euo pipefail

usage() {
  cat >&2 <<END
usage: $0 "SCRIPT ARGS"
       $0 "SCRIPT ARGS" WORKER_NUM
       $0 "SCRIPT ARGS" WORKER_NUM MASTER_PORT LOG_DIR JOIN CLUSTER_TIME_OUT
       $0 "SCRIPT ARGS" WORKER_NUM LOCAL_WORKER MASTER_ADDR MASTER_PORT NODE_RANK LOG_DIR JOIN CLUSTER_TIME_OUT
${1:-}
END
  exit 2
}

python=${PYTHON:-python3}
workers=${2:-8} log_dir=output/msrun_log join=True timeout=7200 hosts=()
case $# in
  1 | 2) ;;
  6) hosts=(--master-port "$3") log_dir=$4 join=$5 timeout=$6 ;;
  9)
    [[ $2 =~ ^[1-9][0-9]*$ && $3 =~ ^[1-9][0-9]*$ ]] && (($2 % $3 == 0)) ||
      usage "WORKER_NUM ($2) must be a multiple of LOCAL_WORKER ($3)"
    hosts=(--nodes $(($2 / $3)) --master-addr "$4" --master-port "$5" --node-rank "$6") log_dir=$7 join=$8 timeout=$9
    ;;
  *) usage ;;
esac

# As in MindFormers' script: the folder above this one can be imported from, and MindFormers logs under output/.
suffix=${MF_LOG_SUFFIX:+_$MF_LOG_SUFFIX}
log_dir=$log_dir$suffix
PYTHONPATH=$(realpath -- "$(dirname -- "$0")/..")${PYTHONPATH:+:$PYTHONPATH}
export PYTHONPATH LOG_MF_PATH=${LOG_MF_PATH:-$PWD/output/log$suffix}
[[ ${PLOG_REDIRECT_TO_OUTPUT:-False} == False ]] || export ASCEND_PROCESS_LOG_PATH=$PWD/output/plog$suffix

# The command is split as a shell would split it, but nothing in it is expanded or run.
mapfile -d '' command < <("$python" -c 'import shlex, sys; print(*shlex.split(sys.argv[1]), sep="\0", end="\0")' "$1" 2>/dev/null)
[[ -n ${command[0]:-} ]] || usage "the command is empty, or has an unclosed quote"
launch=("$python" -m msctx launch --workers "$workers" --log-dir "$log_dir" --timeout "$timeout" "${hosts[@]}" --bind_core=True)

case ${join,,} in
  true) exec "${launch[@]}" -- "${command[@]}" ;;
  false)
    "${launch[@]}" --dry-run -- "${command[@]}" >/dev/null # refuse now what can be refused now
    mkdir -p -- "$log_dir"
    log=$log_dir/launch.log
    (set -o noclobber && : >"$log") 2>/dev/null || log=$(mktemp -- "$log_dir/launch-XXXXXX.log")
    nohup "${launch[@]}" -- "${command[@]}" >>"$log" 2>&1 </dev/null &
    echo "started as process $!; its output is in $log"
    ;;
  *) usage "JOIN ($join) must be True or False" ;;
esac
