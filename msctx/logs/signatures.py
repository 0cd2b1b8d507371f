"""What each known failure looks like in a log, what it means, and what to do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

# An echo only waited for another rank. A wrapper says nothing by itself.
Role = Literal["first", "echo", "wrapper"]
# Whether `--max-restarts` starts the job again. `once`: unless it has failed so before, with no progress between.
Retry = Literal["always", "once", "never"]
RETRY_TEXTS = {
    "always": "It can pass, so `--max-restarts` starts the job again.",
    "once": "`--max-restarts` starts the job again, unless it has failed so before with no progress between.",
    "never": "It would happen again, so `--max-restarts` does not restart.",
}
_ROLE_NAMES = {"first": "a cause", "echo": "a result of another failure", "wrapper": "hides its cause"}


@dataclass(frozen=True)
class Signature:
    code: str
    role: Role
    retry: Retry
    phrases: tuple[str, ...]  # any one of them; none where the verdict comes from other evidence
    meaning: str
    help: str
    sample: str = ""
    setting: Callable[[Any], Any] | None = None  # of a Job: the one to change


_OTHERS = "read the log of the rank that it waited for"

# Of two that match one line, the earlier counts.
_TABLE = (
    Signature(
        "config-error",
        "first",
        "never",
        ("msctx.diagnostics.ConfigError: ",),
        "`build_context` refused the config.",
        "`msctx check` shows each mistake with its fix",
        "msctx.diagnostics.ConfigError: job.yaml has 1 error",
    ),
    Signature(
        "port-in-use",
        "first",
        "once",
        ("Failed to call bind",),
        "The scheduler's port is taken, often by an old job.",
        "give every node another `--master-port`",
        "[ERROR] DISTRIBUTED(7,7f,python):2026-01-01-10:00:00.000.000 Listen] Failed to call bind, url: 127.0.0.1:8118",
    ),
    Signature(
        "same-rank-twice",
        "first",
        "never",
        ("Repeated registration node",),
        "Two processes claim one rank.",
        "give each host its own `--node-rank`, and end the workers of old jobs",
        "RuntimeError: Repeated registration node: 3 to the scheduler.",
    ),
    Signature(
        "no-launcher",
        "first",
        "never",
        ("RANK_ID has not been exported", "Role name '' is invalid", "no launcher started"),
        "`init()` ran without a launcher that MindSpore knows.",
        "start it with `msctx launch`, or turn `use_parallel` off",
        "RuntimeError: Role name '' is invalid.",
        lambda job: job.parallelism.enabled,
    ),
    Signature(
        "no-cann",
        "first",
        "never",
        ("Unsupported device target Ascend", "MindSpore finds no Ascend"),
        "CANN is absent, not sourced, or of another release.",
        "source its set_env.sh; `msctx doctor` shows the versions",
        "RuntimeError: Unsupported device target Ascend. This process only supports one of the ['CPU'].",
        lambda job: job.device.target,
    ),
    Signature(
        "cann-python",
        "first",
        "never",
        ("EC0010", "Failed to import Python module"),
        "CANN's Python packages cannot be imported.",
        "source its set_env.sh, and install the module that is named",
        "EC0010: Failed to import Python module [ModuleNotFoundError: No module named 'te'.].",
    ),
    Signature(
        "device-id-unknown",
        "first",
        "never",
        ("107001", "device id error"),
        "The device id is outside the visible devices.",
        "ids start at 0 under ASCEND_RT_VISIBLE_DEVICES; and give each host a name of its own",
        "RuntimeError: Call aclrtSetDevice failed, ret[107001].",
        lambda job: job.device.id,
    ),
    Signature(
        "device-will-not-open",
        "first",
        "always",
        ("507033", "open device "),
        "The device could not be opened.",
        "run `npu-smi info` in the same container, and look for other processes that use it",
        "RuntimeError: Call aclrtSetDevice failed, ret[507033].",
    ),
    Signature(
        "feature-unsupported",
        "first",
        "never",
        ("207000", "feature not support"),
        "The chip or its driver lacks a feature, as an inference card does.",
        "use a supported chip and driver",
        "EE1001: rtStreamCreate execute failed, reason=[feature not support]",
    ),
    Signature(
        "device-held",
        "first",
        "always",
        (
            "EJ0001",
            "Failed to initialize the HCCP process",
            "may be other processes occupying this card",
            "less than half of total memory size",
        ),
        "Another job still holds the device.",
        "end that job and wait, or choose another device",
        "EJ0001: Failed to initialize the HCCP process. Reason: Maybe the last training process is running.",
    ),
    Signature(
        "limit-too-high",
        "first",
        "never",
        ("The Free Device Memory Size is",),
        "`max_device_memory` is more than the card has free.",
        "lower `max_device_memory`",
        "RuntimeError: The Free Device Memory Size is 29.1 GB, max_device_memory should be in range (0-29.1] GB",
        lambda job: job.device.max_memory,
    ),
    Signature(
        "out-of-memory",
        "first",
        "never",
        ("Out of Memory!!!", "Memory not enough", "isn't enough and alloc failed", "is more than total mem size"),
        "MindSpore's memory pool is full.",
        "take a smaller batch, recompute, shard more, or raise `max_device_memory`; `msctx search` finds what fits",
        "RuntimeError: Out of Memory!!! Request memory size: 8589934592, device free size: 1024",
        lambda job: job.device.max_memory,
    ),
    Signature(
        "no-memory-for-hccl",
        "first",
        "never",
        ("EL0004", "207001", "EI0007", "EI0011"),
        "No memory is left outside MindSpore's pool, where each HCCL group takes twice HCCL_BUFFSIZE.",
        "lower `max_device_memory` or HCCL_BUFFSIZE",
        "EL0004: Failed to allocate memory.",
        lambda job: job.device.max_memory,
    ),
    Signature(
        "host-out-of-memory",
        "first",
        "once",
        ("MemoryError", "std::bad_alloc", "Cannot allocate memory"),
        "The host ran out of memory.",
        "use fewer dataset workers, or load less on each rank",
        "MemoryError",
    ),
    Signature(
        "bad-link",
        "first",
        "always",
        ("error cqe", "cqe err status", "tlsStatus are inconsistent"),
        "A link drops packets, or the devices differ in TLS.",
        "check both ends with hccn_tool",
        "[ERROR] HCCL(7,python):2026-01-01-10:00:00.000.000 [heartbeat.cc:1] cqe err status[12], remoteIP[192.0.2.1]",
    ),
    Signature(
        "bad-rank-table",
        "first",
        "never",
        ("EI0004", "EI0014", "ranktable or rank is invalid", "EI0001"),
        "The rank table or an HCCL variable is malformed, or does not suit the hosts.",
        "correct the value that is named; `msctx doctor` checks the variables",
        "EI0004: The ranktable or rank is invalid.",
    ),
    Signature(
        "collectives-differ",
        "first",
        "once",
        ("EI0005", "inconsistent between ranks"),
        "Two ranks call different collectives, or with different sizes.",
        "compare their configs, code and batch shapes",
        "EI0005: The arguments for collective communication are inconsistent between ranks.",
    ),
    Signature(
        "hccl-port-in-use",
        "first",
        "always",
        ("EJ0003", "EI0019", "EI0020", "have been bound already"),
        "HCCL's port is taken.",
        "end the other job, or set HCCL_IF_BASE_PORT or HCCL_NPU_SOCKET_PORT_RANGE",
        "EJ0003: Failed to bind the IP port. Reason: The IP address and port have been bound already.",
    ),
    Signature(
        "degrees-do-not-fit",
        "first",
        "never",
        ("divisible by strategy", "must be divisible by 8, or equal to 1, 2 or 4", "Stage num is"),
        "The parallel degrees do not suit a shape, the devices or the layers.",
        "`msctx check` names the degree to change",
        "RuntimeError: MatMul: the shape 7 must be divisible by strategy 2",
        lambda job: job.parallelism.mp,
    ),
    Signature(
        "bad-checkpoint",
        "first",
        "once",
        ("Failed to read the checkpoint file", "For 'load_param_into_net'", "is not a valid path to load checkpoint"),
        "The weights are truncated, missing for this rank, or split for another layout.",
        "`msctx doctor` checks the files; another layout needs `auto_trans_ckpt`",
        "ValueError: Failed to read the checkpoint file a.ckpt. May not have permission to read it.",
        lambda job: job.checkpoints.load,
    ),
    Signature(
        "dataset-error",
        "first",
        "once",
        ("Dataset Pipeline Error Message", "user defined Python function in dataset"),
        "The dataset's pipeline failed.",
        "read that section of the log, and fix the data or its code",
        "RuntimeError: Exception thrown from user defined Python function in dataset.",
    ),
    Signature(
        "no-data-arrived",
        "first",
        "always",
        ("GetNext",),
        "The device timed out waiting for data.",
        "look for a slow or broken dataset; try it without sink mode",
        "E39999: Aicpu kernel execute failed, fault op_name=Default/GetNext-op0",
        lambda job: job.batch.sink_mode,
    ),
    Signature(
        "kernel-fault",
        "first",
        "once",
        ("aicore error", "aivec error", "507015", "507035", "507014", "507034"),
        "A kernel failed, often on an index out of range. The error appears later, so the Python line may be wrong.",
        "read `fault kernel_name`, and run again after `mindspore.runtime.launch_blocking()`",
        "EZ9999: The error from device(chipId:0), there is an aivec error exception",
    ),
    Signature(
        "device-failed",
        "first",
        "always",
        ("507010", "lost heartbeat", "EL0001", "507899"),
        "The device or its driver failed.",
        "leave this device out, and tell the cluster's operator",
        "EL0001: Failed to open the device.",
    ),
    Signature(
        "crash",
        "first",
        "once",
        ("Segmentation fault", "Fatal Python error", "terminate called", "core dumped"),
        "The process crashed in native code.",
        "read the lines before it; `python -X faulthandler` shows the Python stack",
        "Fatal Python error: Segmentation fault",
    ),
    Signature(
        "cluster-did-not-form",
        "echo",
        "always",
        ("Failed to initialize distributed job cluster", "could not join a dynamic cluster"),
        "Too few workers reached the scheduler in time.",
        "compare the workers, address and port on every host",
        "RuntimeError: Failed to initialize distributed job cluster because some processes are not spawned.",
    ),
    Signature(
        "heartbeat-stopped",
        "echo",
        "always",
        ("is timed out. It may exit", "total number of timed out node", "cluster is unhealthy"),
        "A worker's heartbeat stopped. The scheduler may name the wrong one.",
        _OTHERS,
        "[ERROR] DISTRIBUTED(7,7f,python):2026-01-01-10:00:00.000.000 The node: 0 is timed out. It may exit",
    ),
    Signature(
        "no-group-id",
        "echo",
        "always",
        ("Failed to fetch the unique id",),
        "A group's first rank has died, or is late.",
        "read that rank's log; in a large job raise MS_NODE_TIMEOUT",
        "RuntimeError: Failed to fetch the unique id of the collective lib from the meta server node.",
    ),
    Signature(
        "group-did-not-form",
        "echo",
        "always",
        ("EI0015", "topo exchange server get socket timeout", "Failed to connect agent"),
        "Some ranks never reached the others while a group formed.",
        "check HCCL_IF_IP and HCCL_SOCKET_IFNAME on their hosts",
        "EI0015: Failed to collect cluster information of the communicator",
    ),
    Signature(
        "connect-time-out",
        "echo",
        "always",
        ("EI0006", "Getting socket times out", "connected p2p timeout"),
        "Another rank did not connect within HCCL_CONNECT_TIMEOUT.",
        "raise that limit if a rank was only slow; else check the links",
        "EI0006: Getting socket times out. Reason: 1. The remote does not initiate a connect request.",
    ),
    Signature(
        "collective-time-out",
        "echo",
        "always",
        (
            "EI0002",
            "Notify register",
            "event wait timeout",
            "Failed to wait for receiving",
            "Launch kernel failed: Default/AllReduce",
            "Launch kernel failed: Default/AllGather",
            "Launch kernel failed: Default/Broadcast",
        ),
        "Another rank did not join a collective: it has died, is busy elsewhere, or has fewer batches.",
        _OTHERS,
        "EI0002: The wait execution of the Notify register times out.",
    ),
    Signature(
        "interrupted",
        "echo",
        "always",
        ("KeyboardInterrupt", "EOFError", "BrokenPipeError", "ConnectionResetError"),
        "The process was stopped, or lost a helper process.",
        "look for an earlier failure",
        "KeyboardInterrupt",
    ),
    Signature(
        "device-error",
        "wrapper",
        "always",
        (
            "Sync stream failed",
            "Sync stream error",
            "Communicator of group",
            "runtime initialization failed",
            "9999: Inner Error",
        ),
        "The device reported an error, but this log does not say which.",
        "give `msctx diagnose` CANN's plog folder too",
        "RuntimeError: Sync stream failed:Ascend_0",
    ),
    Signature("exception", "first", "once", (), "The script raised an exception.", "fix it at the line that is shown"),
    Signature(
        "killed",
        "first",
        "always",
        (),
        "A signal ended the process.",
        "for SIGKILL, look in the kernel's log (`dmesg`) for the host running out of memory",
    ),
    Signature(
        "exit-status",
        "first",
        "once",
        (),
        "The process exited with an error, but no traceback.",
        "read the end of its log",
    ),
    Signature(
        "missing-ranks",
        "first",
        "always",
        (),
        "Some ranks never joined the cluster, or left no log here.",
        "check that their host started; if it did, give its logs too",
    ),
    Signature(
        "silent-ranks",
        "first",
        "always",
        (),
        "The others timed out, but these ranks reported nothing.",
        "they were killed, or hung, or were busy elsewhere; `launch --hang-timeout` shows where",
    ),
    Signature(
        "left-early",
        "first",
        "once",
        (),
        "A rank's script ended while the others waited for it.",
        "make every rank take the same steps, with as many batches",
    ),
    Signature(
        "stopped",
        "first",
        "never",
        (),
        "`launch` got a signal, as when the scheduler pre-empts a job.",
        "run the same command again, with `--resume`",
    ),
    Signature(
        "hang",
        "first",
        "always",
        (),
        "No rank made progress for as long as `--hang-timeout`.",
        "look first at the ranks whose stacks differ from the rest",
    ),
)
SIGNATURES = {signature.code: signature for signature in _TABLE}


def explanation(code: str) -> str:
    signature = SIGNATURES[code]
    parts = [
        f"### {code} ({_ROLE_NAMES[signature.role]})",
        f"{signature.meaning} What to do: {signature.help}. {RETRY_TEXTS[signature.retry]}",
    ]
    return "\n\n".join([*parts, *([f"```text\n{signature.sample}\n```"] if signature.sample else [])]) + "\n"


def reference() -> str:
    heading = "# Failures\n\nMade by `msctx explain --reference failures`; edit the signatures, not this page.\n"
    return "\n".join([heading, "The samples are made up, in the form of real lines.\n", *map(explanation, SIGNATURES)])
