#!/usr/bin/env bash
# A real Slurm of two nodes, each in a network namespace, for the tests. It needs root, and Debian's
# slurmctld, slurmd, slurm-client and munge. Everything that it makes lies in FOLDER.
#   slurm_cluster.sh start FOLDER | run FOLDER COMMAND... | stop FOLDER
set -euo pipefail
action=$1 folder=$(realpath -m -- "$2")
shift 2
space=msctx-slurm-$(cksum <<<"$folder" | cut -d' ' -f1)
export SLURM_CONF=$folder/slurm.conf

# As on Debian, a node's own name is 127.0.1.1 to itself.
on_node() {
  local node=$1
  shift
  ip netns exec "$space-$node" unshare --uts bash -c \
    'hostname "npu0$1" && mount --bind "$2/hosts$1" /etc/hosts && exec "${@:3}"' - "$node" "$folder" "$@"
}

start() {
  mkdir -p "$folder"
  for node in 1 2; do
    ip netns add "$space-$node"
    printf '127.0.0.1 localhost\n127.0.1.1 npu0%s\n192.0.2.%s npu0%s\n' $node $((3 - node)) $((3 - node)) >"$folder/hosts$node"
  done
  ip -n "$space-1" link add eth0 type veth peer name eth0 netns "$space-2"
  for node in 1 2; do
    ip -n "$space-$node" addr add "192.0.2.$node/24" dev eth0
    ip -n "$space-$node" link set eth0 up
    ip -n "$space-$node" link set lo up
  done
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=npu01(192.0.2.1)
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool-%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
NodeName=npu0[1-2] NodeAddr=192.0.2.[1-2] CPUs=1
PartitionName=all Nodes=ALL Default=YES
END
  echo CgroupPlugin=cgroup/v1 >"$folder/cgroup.conf" # this one starts without cgroups, and none are used
  mungekey --create --force --keyfile "$folder/munge.key"
  on_node 1 munged --foreground --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" \
    --pid-file "$folder/munged.pid" --seed-file "$folder/munge.seed" &>"$folder/munged.log" &
  sleep 1
  on_node 1 slurmctld -D &>"$folder/slurmctld.log" &
  for node in 1 2; do
    on_node $node slurmd -D -N npu0$node &>"$folder/slurmd$node.log" &
  done
  for _ in {1..60}; do
    [[ $(on_node 1 sinfo --noheader --format '%D %t' 2>/dev/null) == "2 idle" ]] && return
    sleep 0.5
  done
  echo "Slurm did not start; its logs are in $folder" >&2
  return 1
}

# Only this script has started anything in these namespaces.
stop() {
  for node in 1 2; do
    ip netns pids "$space-$node" | xargs --no-run-if-empty kill -KILL || true
    ip netns delete "$space-$node" || true
  done
}

case $action in
  start | stop) "$action" ;;
  run) on_node 1 "$@" ;;
  *) echo "usage: $0 start FOLDER | run FOLDER COMMAND... | stop FOLDER" >&2 && exit 2 ;;
esac
