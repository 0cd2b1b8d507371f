"""The HCCL_* variables, and the values that CANN's manual allows."""

from collections.abc import Iterator, Mapping

_RANGES = {
    "HCCL_CONNECT_TIMEOUT": (120, 7200),
    "HCCL_EXEC_TIMEOUT": (0, 2**31 - 1),
    "HCCL_BUFFSIZE": (1, 2**31 - 1),
    "HCCL_IF_BASE_PORT": (1024, 65520),
    "HCCL_RDMA_TIMEOUT": (5, 24),
    "HCCL_RDMA_RETRY_CNT": (1, 7),
    "HCCL_RDMA_SL": (0, 7),
    "HCCL_RDMA_TC": (0, 255),
    **dict.fromkeys(("HCCL_WHITELIST_DISABLE", "HCCL_INTRA_PCIE_ENABLE", "HCCL_INTRA_ROCE_ENABLE"), (0, 1)),
}
_A2_RANGES = {"HCCL_RDMA_TIMEOUT": (5, 20)}
_CHOICES = {"HCCL_DETERMINISTIC": ("true", "false", "strict"), "HCCL_SOCKET_FAMILY": ("af_inet", "af_inet6")}
_DEFAULT_BUFFER_MIB = 200


def variable_problems(environ: Mapping[str, str], *, is_a2_or_later: bool) -> Iterator[str]:
    import psutil  # `check` needs this module, and should start without that one

    given = {name: value.strip() for name, value in environ.items() if name.startswith("HCCL_") and value.strip()}
    for name, (least, most) in (_RANGES | (_A2_RANGES if is_a2_or_later else {})).items():
        number = given.get(name, str(least))
        whole = number.partition(".")[0] if name == "HCCL_EXEC_TIMEOUT" else number
        if not whole.isdecimal() or not least <= int(whole) <= most:
            yield f"{name} is {number!r}; it must be {least} to {most}"
        elif name == "HCCL_RDMA_TC" and int(whole) % 4:
            yield f"{name} is {number!r}; it must be a multiple of 4"
    for name, choices in _CHOICES.items():
        if given.get(name, choices[0]).lower() not in choices:
            yield f"{name} is {given[name]!r}; it must be one of {', '.join(choices)}"
    if given.get("HCCL_INTRA_PCIE_ENABLE") == given.get("HCCL_INTRA_ROCE_ENABLE") == "1":
        yield "HCCL_INTRA_PCIE_ENABLE and HCCL_INTRA_ROCE_ENABLE are both 1; choose one"
    interfaces = psutil.net_if_addrs()
    addresses = {entry.address.partition("%")[0] for entries in interfaces.values() for entry in entries}
    if (address := given.get("HCCL_IF_IP")) and address not in addresses:
        yield f"HCCL_IF_IP is {address!r}, which is no address of this host"
    pattern = None if address else given.get("HCCL_SOCKET_IFNAME")  # the address outranks it
    if pattern and not any(_selects(pattern, name) for name in interfaces):
        yield f"HCCL_SOCKET_IFNAME is {pattern!r}, but this host has no such interface; it has {', '.join(interfaces)}"


def buffer_mib(environ: Mapping[str, str]) -> int:
    """What one communication group takes, outside MindSpore's pool."""
    size = environ.get("HCCL_BUFFSIZE", "").strip()
    return 2 * (int(size) if size.isdecimal() else _DEFAULT_BUFFER_MIB)


def _selects(pattern: str, interface: str) -> bool:
    """Names are prefixes, unless `=` stands first. `^` selects the others."""
    is_inverted = pattern.startswith("^")
    names = pattern.removeprefix("^")
    listed = names.removeprefix("=").split(",")
    return is_inverted != (interface in listed if names.startswith("=") else interface.startswith(tuple(listed)))
