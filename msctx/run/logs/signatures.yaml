# What each known failure looks like in a log, what it means, and what to do.
# signatures.py describes the fields. Of two signatures that match one line, the earlier counts.

config-error:
  role: first
  retry: never
  phrases:
    - 'msctx.diagnostics.ConfigError: '
  meaning: '`build_context` refused the config.'
  help: '`msctx check` shows each mistake with its fix'
  sample: 'msctx.diagnostics.ConfigError: job.yaml has 1 error'

port-in-use:
  role: first
  retry: once
  phrases:
    - Failed to call bind
  meaning: The scheduler's port is taken, often by an old job.
  help: give every node another `--master-port`
  sample: '[ERROR] DISTRIBUTED(7,7f,python):2026-01-01-10:00:00.000.000 Listen] Failed to call bind, url: 127.0.0.1:8118'

same-rank-twice:
  role: first
  retry: never
  phrases:
    - Repeated registration node
  meaning: Two processes claim one rank.
  help: give each host its own `--node-rank`, and end the workers of old jobs
  sample: 'RuntimeError: Repeated registration node: 3 to the scheduler.'

no-launcher:
  role: first
  retry: never
  phrases:
    - RANK_ID has not been exported
    - Role name '' is invalid
    - no launcher started
  meaning: '`init()` ran without a launcher that MindSpore knows.'
  help: start it with `msctx launch`, or turn `use_parallel` off
  sample: 'RuntimeError: Role name '''' is invalid.'
  setting: parallelism.enabled

no-cann:
  role: first
  retry: never
  phrases:
    - Unsupported device target Ascend
    - MindSpore finds no Ascend
  meaning: CANN is absent, not sourced, or of another release.
  help: source its set_env.sh; `msctx doctor` shows the versions
  sample: 'RuntimeError: Unsupported device target Ascend. This process only supports one of the [''CPU''].'
  setting: device.target

cann-python:
  role: first
  retry: never
  phrases:
    - EC0010
    - Failed to import Python module
  meaning: CANN's Python packages cannot be imported.
  help: source its set_env.sh, and install the module that is named
  sample: 'EC0010: Failed to import Python module [ModuleNotFoundError: No module named ''te''.].'

no-hccl-package:
  role: first
  retry: never
  phrases:
    - '"hccl" wheel was not installed'
    - No module named 'hccl
  meaning: CANN's `hccl` Python package is not on the path.
  help: source CANN's set_env.sh, or install the hccl wheel from its lib64 folder
  sample: 'RuntimeError: "hccl" wheel was not installed correctly.'

static-tls:
  role: first
  retry: never
  phrases:
    - cannot allocate memory in static TLS block
  meaning: A library that needs static thread storage was loaded too late, as often on ARM hosts. The host is not
    short of memory.
  help: put the library that is named into LD_PRELOAD, or import its package first
  sample: 'ImportError: libgomp.so.1: cannot allocate memory in static TLS block'

driver-against-cann:
  role: first
  retry: never
  phrases:
    - aicpu ops package failed
    - checksum aicpu package failed
  meaning: The driver refused CANN's package of AICPU operators, as when the two are of releases that do not go
    together.
  help: compare the versions of the driver, the firmware and CANN; `msctx doctor` prints them
  sample: E39999 tsd client wait response fail. load aicpu ops package failed, device[0]

versions-differ:
  role: first
  retry: never
  phrases:
    - EI0008
  meaning: The hosts have different releases of HCCL.
  help: install one release of CANN on all hosts
  sample: 'EI0008: The HCCL versions are inconsistent.'

no-kernel-package:
  role: first
  retry: never
  phrases:
    - '561003'
    - '561112'
    - EZ3002
    - EZ3003
  meaning: This CANN has no kernel for an operator with these types.
  help: install the kernels package of the same CANN release and chip, or change the operator's types
  sample: 'RuntimeError: aclnnAdd call failed, error code 561003'

bad-argument:
  role: first
  retry: never
  phrases:
    - EZ1001
    - EI0003
    - '161002'
  meaning: An operator or a collective refused a shape, a type or a value.
  help: CANN's line names the argument; change what the Python line passes
  sample: 'EZ1001: The self tensor cannot be larger than 8 dimensions.'

bad-variable:
  role: first
  retry: never
  phrases:
    - EE2002
  meaning: A variable of the environment has a value that the runtime refuses.
  help: correct the variable that is named; `msctx doctor` checks the visible devices
  sample: 'EE2002: Value 9 for environment variable ASCEND_RT_VISIBLE_DEVICES is invalid.'

disk-full:
  role: first
  retry: once
  phrases:
    - No space left on device
    - Disk quota exceeded
  meaning: A disk is full, so logs and saves may be incomplete.
  help: free some space, or keep fewer checkpoints; /dev/shm counts too
  sample: 'OSError: [Errno 28] No space left on device'

device-id-unknown:
  role: first
  retry: never
  phrases:
    - '107001'
    - device id error
    - EL0002
  meaning: The device id is outside the visible devices.
  help: ids start at 0 under ASCEND_RT_VISIBLE_DEVICES; and give each host a name of its own
  sample: 'RuntimeError: Call aclrtSetDevice failed, ret[107001].'
  setting: device.id

device-will-not-open:
  role: first
  retry: always
  phrases:
    - '507033'
    - 'open device '
  meaning: The device could not be opened.
  help: run `npu-smi info` in the same container, and look for other processes that use it
  sample: 'RuntimeError: Call aclrtSetDevice failed, ret[507033].'

feature-unsupported:
  role: first
  retry: never
  phrases:
    - '207000'
    - feature not support
  meaning: The chip or its driver lacks a feature, as an inference card does.
  help: use a supported chip and driver
  sample: 'EE1001: rtStreamCreate execute failed, reason=[feature not support]'

device-held:
  role: first
  retry: always
  phrases:
    - may be other processes occupying this card
    - less than half of total memory size
    - EJ0001
    - Failed to initialize the HCCP process
    - EL0005
  meaning: Another job still holds the device.
  help: end that job and wait, or choose another device
  sample: 'EJ0001: Failed to initialize the HCCP process. Reason: Maybe the last training process is running.'

limit-too-high:
  role: first
  retry: never
  phrases:
    - The Free Device Memory Size is
  meaning: '`max_device_memory` is more than the card has free.'
  help: lower `max_device_memory`
  sample: 'RuntimeError: The Free Device Memory Size is 29.1 GB, max_device_memory should be in range (0-29.1] GB'
  setting: device.max_memory

out-of-memory:
  role: first
  retry: never
  phrases:
    - Out of Memory!!!
    - Memory not enough
    - isn't enough and alloc failed
    - is more than total mem size
  meaning: MindSpore's memory pool is full.
  help: take a smaller batch, recompute, shard more, or raise `max_device_memory`; `msctx search` finds what fits
  sample: 'RuntimeError: Out of Memory!!! Request memory size: 8589934592, device free size: 1024'
  setting: device.max_memory

no-memory-for-hccl:
  role: first
  retry: never
  phrases:
    - EL0004
    - '207001'
    - EI0007
    - EI0011
  meaning: No memory is left outside MindSpore's pool, where each HCCL group takes twice HCCL_BUFFSIZE.
  help: lower `max_device_memory` or HCCL_BUFFSIZE
  sample: 'EL0004: Failed to allocate memory.'
  setting: device.max_memory

host-out-of-memory:
  role: first
  retry: once
  phrases:
    - MemoryError
    - std::bad_alloc
    - Cannot allocate memory
  meaning: The host ran out of memory.
  help: use fewer dataset workers, or load less on each rank
  sample: MemoryError

bad-link:
  role: first
  retry: always
  phrases:
    - error cqe
    - cqe err status
    - tlsStatus are inconsistent
    - EI0013
    - EI0016
    - EJ0002
    - '507056'
  meaning: A link is down or drops packets, or the devices differ in TLS.
  help: check both ends with hccn_tool
  sample: '[ERROR] HCCL(7,python):2026-01-01-10:00:00.000.000 [heartbeat.cc:1] cqe err status[12], remoteIP[192.0.2.1]'

no-connection:
  role: first
  retry: always
  phrases:
    - EI0009
    - EI0010
  meaning: Two devices could not open a connection. The fault may be at the other end, which the line names.
  help: check both devices with hccn_tool and `npu-smi info`, and give `msctx diagnose` CANN's plog folder too
  sample: 'EI0009: Transport init error. Reason: Create Dest error!'

too-many-streams:
  role: first
  retry: once
  phrases:
    - EL0006
    - EL0008
    - EL0009
    - EL0010
    - '207007'
    - '207008'
    - '207009'
  meaning: The device has no streams, events or notifies left. Each communication group takes some.
  help: use fewer groups, and end other processes on the device
  sample: 'EL0009: The stream resources are insufficient.'

bad-rank-table:
  role: first
  retry: never
  phrases:
    - EI0004
    - EI0014
    - EJ0004
    - ranktable or rank is invalid
    - EI0001
  meaning: The rank table or an HCCL variable is malformed, or does not suit the hosts.
  help: correct the value that is named; `msctx doctor` checks the variables
  sample: 'EI0004: The ranktable or rank is invalid.'

collectives-differ:
  role: first
  retry: once
  phrases:
    - EI0005
    - inconsistent between ranks
  meaning: Two ranks call different collectives, or with different sizes.
  help: compare their configs, code and batch shapes
  sample: 'EI0005: The arguments for collective communication are inconsistent between ranks.'

hccl-port-in-use:
  role: first
  retry: always
  phrases:
    - EJ0003
    - EI0019
    - EI0020
    - have been bound already
  meaning: HCCL's port is taken.
  help: end the other job, or set HCCL_IF_BASE_PORT or HCCL_NPU_SOCKET_PORT_RANGE
  sample: 'EJ0003: Failed to bind the IP port. Reason: The IP address and port have been bound already.'

degrees-do-not-fit:
  role: first
  retry: never
  phrases:
    - divisible by strategy
    - must be divisible by 8, or equal to 1, 2 or 4
    - Stage num is
  meaning: The parallel degrees do not suit a shape, the devices or the layers.
  help: '`msctx check` names the degree to change'
  sample: 'RuntimeError: MatMul: the shape 7 must be divisible by strategy 2'
  setting: parallelism.mp

bad-checkpoint:
  role: first
  retry: once
  phrases:
    - Failed to read the checkpoint file
    - For 'load_param_into_net'
    - is not a valid path to load checkpoint
  meaning: The weights are truncated, missing for this rank, or split for another layout.
  help: '`msctx doctor` checks the files; another layout needs `auto_trans_ckpt`'
  sample: 'ValueError: Failed to read the checkpoint file a.ckpt. May not have permission to read it.'
  setting: checkpoints.load

dataset-error:
  role: first
  may_follow_another: true
  retry: once
  phrases:
    - Dataset Pipeline Error Message
    - user defined Python function in dataset
  meaning: The dataset's pipeline failed.
  help: read that section of the log, and fix the data or its code
  sample: 'RuntimeError: Exception thrown from user defined Python function in dataset.'

driver-failed:
  role: first
  retry: always
  phrases:
    - 'driver error:internal error'
    - '[drv api] hal'
  meaning: The device's driver failed in a call. Errors of the dataset or of the runtime only follow from that.
  help: look at `npu-smi info` and at the kernel's log on that host; its driver or its card may need a reset
  sample: 'EL9999  [drv api] halQueueQueryInfo failed: deviceId=0, qid=1, drvRetCode=7.'

data-thread-died:
  role: first
  may_follow_another: true
  retry: once
  phrases:
    - InterruptMaster] Task is terminated
  meaning: The thread that feeds the dataset to the device died. Later errors of the device only follow from that.
  help: read its message, and correct the data's types or the dataset's code
  sample: '[ERROR] MD(7,7f,python):2026-01-01-10:00:00.000.000 InterruptMaster] Task is terminated with err msg'

no-data-arrived:
  role: first
  retry: always
  phrases:
    - GetNext
  meaning: The device timed out waiting for data.
  help: look for a slow or broken dataset; try it without sink mode
  sample: 'E39999: Aicpu kernel execute failed, fault op_name=Default/GetNext-op0'
  setting: batch.sink_mode

kernel-fault:
  role: first
  retry: once
  phrases:
    - aicore error
    - aivec error
    - '507015'
    - '507035'
    - '507014'
    - '507034'
    - '507017'
    - '507018'
    - aicpu exception
    - during AICPU execution
  meaning: A kernel failed, often on an index out of range. The error appears later, so the Python line may be wrong.
  help: read `fault kernel_name`, and run again after `mindspore.runtime.launch_blocking()`
  sample: 'EZ9999: The error from device(chipId:0), there is an aivec error exception'

device-memory-failed:
  role: first
  retry: always
  phrases:
    - '507053'
    - '507054'
    - '507055'
    - EI0012
    - multi-bit ECC
  meaning: The device's memory, or a copy between two devices' memories, failed.
  help: leave this device out, and tell the cluster's operator
  sample: 'EZ9999: rtStreamSynchronize execute failed, runtime result = 507054'

device-failed:
  role: first
  retry: always
  phrases:
    - '507010'
    - lost heartbeat
    - EL0001
    - '507899'
  meaning: The device or its driver failed.
  help: leave this device out, and tell the cluster's operator
  sample: 'EL0001: Failed to open the device.'

crash:
  role: first
  retry: once
  phrases:
    - Segmentation fault
    - Fatal Python error
    - terminate called
    - core dumped
  meaning: The process crashed in native code.
  help: read the lines before it; `python -X faulthandler` shows the Python stack
  sample: 'Fatal Python error: Segmentation fault'

cluster-did-not-form:
  role: echo
  retry: always
  phrases:
    - Failed to initialize distributed job cluster
    - could not join a dynamic cluster
  meaning: Too few workers reached the scheduler in time.
  help: compare the workers, address and port on every host
  sample: 'RuntimeError: Failed to initialize distributed job cluster because some processes are not spawned.'

heartbeat-stopped:
  role: echo
  retry: always
  phrases:
    - is timed out. It may exit
    - total number of timed out node
    - cluster is unhealthy
  meaning: A worker's heartbeat stopped. The scheduler may name the wrong one.
  help: read the log of the rank that it waited for
  sample: '[ERROR] DISTRIBUTED(7,7f,python):2026-01-01-10:00:00.000.000 The node: 0 is timed out. It may exit'

no-group-id:
  role: echo
  retry: always
  phrases:
    - Failed to fetch the unique id
  meaning: A group's first rank has died, or is late.
  help: read that rank's log; in a large job raise MS_NODE_TIMEOUT
  sample: 'RuntimeError: Failed to fetch the unique id of the collective lib from the meta server node.'

group-did-not-form:
  role: echo
  retry: always
  phrases:
    - EI0015
    - topo exchange server get socket timeout
    - Failed to connect agent
  meaning: Some ranks never reached the others while a group formed.
  help: check HCCL_IF_IP and HCCL_SOCKET_IFNAME on their hosts
  sample: 'EI0015: Failed to collect cluster information of the communicator'

connect-time-out:
  role: echo
  retry: always
  phrases:
    - EI0006
    - Getting socket times out
    - connected p2p timeout
  meaning: Another rank did not connect within HCCL_CONNECT_TIMEOUT.
  help: raise that limit if a rank was only slow; else check the links
  sample: 'EI0006: Getting socket times out. Reason: 1. The remote does not initiate a connect request.'

collective-time-out:
  role: echo
  retry: always
  phrases:
    - EI0002
    - EE1002
    - '507057'
    - Notify register
    - event wait timeout
    - Failed to wait for receiving
    - 'Launch kernel failed: Default/AllReduce'
    - 'Launch kernel failed: Default/AllGather'
    - 'Launch kernel failed: Default/Broadcast'
  meaning: 'Another rank did not join a collective: it has died, is busy elsewhere, or has fewer batches.'
  help: read the log of the rank that it waited for
  sample: 'EI0002: The wait execution of the Notify register times out.'

interrupted:
  role: echo
  retry: always
  phrases:
    - KeyboardInterrupt
    - EOFError
    - BrokenPipeError
    - ConnectionResetError
  meaning: The process was stopped, or lost a helper process.
  help: look for an earlier failure
  sample: KeyboardInterrupt

device-error:
  role: wrapper
  retry: always
  phrases:
    - Sync stream failed
    - Sync stream error
    - Communicator of group
    - runtime initialization failed
    - '9999: Inner Error'
  meaning: The device reported an error, but this log does not say which.
  help: give `msctx diagnose` CANN's plog folder too
  sample: 'RuntimeError: Sync stream failed:Ascend_0'

cann-error:
  role: first
  retry: once
  meaning: CANN reported an error with a code of its own.
  help: read CANN's line; its manual explains each code
  sample: 'EH0001: Value 7 for deviceId is invalid. It failed.'

exception:
  role: first
  retry: once
  meaning: The script raised an exception.
  help: fix it at the line that is shown

killed:
  role: first
  retry: always
  meaning: A signal ended the process.
  help: for SIGKILL, look in the kernel's log (`dmesg`) for the host running out of memory, and at the scheduler's
    time limit

exit-status:
  role: first
  retry: once
  meaning: The process exited with an error, but no traceback.
  help: read the end of its log

missing-ranks:
  role: first
  retry: always
  meaning: Some ranks never joined the cluster, or left no log here.
  help: check that their host started; if it did, give its logs too

silent-ranks:
  role: first
  retry: always
  meaning: The others timed out, but these ranks reported nothing.
  help: they were killed, or hung, or were busy elsewhere; `launch --hang-timeout` shows where

left-early:
  role: first
  retry: once
  meaning: A rank's script ended while the others waited for it.
  help: make every rank take the same steps, with as many batches

stopped:
  role: first
  retry: never
  meaning: '`launch` got a signal, as when the scheduler pre-empts a job.'
  help: run the same command again, with `--resume`

no-error:
  role: first
  retry: always
  meaning: The logs end with no error, and nothing shows that the job ended well.
  help: 'it was killed or it hangs: look at the scheduler''s record and at `dmesg`'

cannot-tell:
  role: first
  retry: always
  meaning: The logs do not show whether the job runs, stopped or ended well.
  help: start it with `msctx launch`, which records that; or let the script print `done` after its last step

hang:
  role: first
  retry: always
  meaning: No rank made progress for as long as `--hang-timeout`.
  help: look first at the ranks whose stacks differ from the rest
