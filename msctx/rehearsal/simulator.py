"""Adjusts MindSpore's simulated device. It has no Python binding, so it is reached by its C++ names."""

import ctypes
from contextlib import suppress

from msctx.rehearsal.standin import mindspore_libraries

_A3 = ("Ascend910_9391", "ascend910_93")
_SOCS = {"A3": _A3, "950": _A3}  # no rehearsal has been tried as a 950


class _SharedPointer(ctypes.Structure):
    # A third word makes ctypes return it through memory, as C++ does with a std::shared_ptr.
    _fields_ = (("object", ctypes.c_void_p), ("counts", ctypes.c_void_p), ("unused", ctypes.c_void_p))


def name_chip(device: str) -> None:
    """Unnamed, the chip has the limits of the first Ascend 910."""
    from mindspore._c_expression import MSContext

    MSContext.get_instance().get_ascend_soc_version()  # the first read would overwrite the name
    core = ctypes.CDLL(str(mindspore_libraries() / "libmindspore_core.so"))
    instance = core["_ZN9mindspore9MsContext11GetInstanceEv"]
    instance.restype = _SharedPointer
    context = ctypes.c_void_p(instance().object)
    setters = ("19set_ascend_soc_name", "22set_ascend_soc_version")
    for setter, text in zip(setters, _SOCS.get(device, (f"Ascend{device}", "ascend910b")), strict=True):
        string = ctypes.c_void_p()  # a std::string of the old ABI is one pointer
        core["_ZNSsC1EPKcRKSaIcE"](ctypes.byref(string), text.encode(), ctypes.byref(ctypes.c_char()))
        core[f"_ZN9mindspore9MsContext{setter}ERKSs"](context, ctypes.byref(string))


def let_callback_threads_sleep() -> None:
    """The threads wait in `aclrtProcessReport(timeout)`, whose simulation returns at once: each would spin."""
    with suppress(OSError, AttributeError, ValueError):  # a build without these names is only slower
        plugin = ctypes.CDLL(str(mindspore_libraries() / "plugin/ascend/libmindspore_ascend_res_manager.so"))
        simulated = plugin["_ZN9mindspore6device6ascend27SimuFuncIaclrtProcessReportIiEET_i"]
        # A std::function that holds a plain function keeps its address in the first word.
        held = ctypes.c_void_p.in_dll(plugin, "_ZN9mindspore6device6ascend19aclrtProcessReport_E")
        if held.value == ctypes.cast(simulated, ctypes.c_void_p).value:
            held.value = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value
