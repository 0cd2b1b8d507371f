"""Whether MindSpore can still be set up in this process, and for this device."""

from msctx.diagnostics import SetupError

try:
    import mindspore as ms
    from mindspore._c_expression import DeviceContextManager, MSContext
    from mindspore.communication import GlobalComm, get_group_size, get_rank
except ImportError as error:
    raise SetupError(
        "running a job needs MindSpore: pip install mindspore 'numpy<2', on Python 3.10 to 3.12"
    ) from error


def is_here(target: str) -> bool:
    return target == "CPU" or bool(MSContext.get_instance().is_pkg_support_device(target))


def refuse_if_unusable(target: str) -> None:
    context = MSContext.get_instance()
    if not is_here(target):
        cause = context.load_plugin_error().strip() or f"MindSpore {ms.__version__} has no {target} plugin"
        raise SetupError(
            f"`context.device_target` is {target}, but MindSpore finds no {target} here: source CANN's set_env.sh "
            "on an Ascend host, set `device_target: CPU`, or try the job with `msctx rehearse`"
        ) from OSError(cause)
    started = DeviceContextManager.get_instance().get_device_context(target)
    if GlobalComm.INITED or (started is not None and started.initialized()):
        raise SetupError(
            "MindSpore's runtime has started already, so its device and memory can no longer be set: "
            "call build_context before init() and before the first operation on a tensor"
        ) from RuntimeError(f"the {target} runtime is initialised")


def rank_and_world_size() -> tuple[int, int]:
    return get_rank(), get_group_size()
