"""Ranks compare the settings that must be equal, so that a stale config on one host stops the job at once."""

import json
from hashlib import sha256

from mindspore._c_expression import is_reboot_node

from msctx.config import Config
from msctx.config.schema.options import OPTIONS, SHARED_OPTIONS, SHARED_SECTIONS
from msctx.config.tree import leaves, thaw
from msctx.diagnostics import SetupError, to_yaml
from msctx.host.cpulist import named_ranks
from msctx.runtime.plan import Plan
from msctx.sharding.ranks import gather_bytes, sum_over_ranks

_DIGEST_BITS = 128


def compare_ranks(plan: Plan) -> None:
    compare_configs(plan.job.config, plan.job.world_size)


def compare_configs(config: Config, world_size: int) -> None:
    """Costs one AllReduce of 128 numbers, whatever the size of the cluster. Only a mismatch gathers the settings."""
    if is_reboot_node():  # MindSpore has restarted this rank alone, and the others are past this point
        return
    mine = json.dumps(shared_settings(config), sort_keys=True).encode()
    digest = int.from_bytes(sha256(mine).digest(), "big")
    ones = sum_over_ranks([digest >> bit & 1 for bit in range(_DIGEST_BITS)])
    if all(count in (0, world_size) for count in ones):
        return
    lines = differences([json.loads(data) for data in gather_bytes(mine)])
    advice = "copy one config to every host, or set `msctx.compare_ranks: false`"
    raise SetupError("\n".join(["the ranks have different settings:", *lines, advice]))


def shared_settings(config: Config) -> dict[str, str]:
    values = {
        key: config[key] for key, option in OPTIONS.items() if key.startswith(SHARED_OPTIONS) and not option.inert
    }
    values |= leaves({name: config[name] for name in SHARED_SECTIONS})
    plain = (str, int, float, list, dict)  # any other object would differ by its address alone
    return {
        key: to_yaml(thaw(value))
        for key, value in values.items()
        if isinstance(thaw(value), plain) and not key.endswith(("_path", "_dir", "_file"))
    }


def differences(settings_by_rank: list[dict[str, str]]) -> list[str]:
    lines = []
    for key in sorted({key for settings in settings_by_rank for key in settings}):
        ranks_by_value: dict[str, list[int]] = {}
        for rank, settings in enumerate(settings_by_rank):
            ranks_by_value.setdefault(settings.get(key, "unset"), []).append(rank)
        if len(ranks_by_value) > 1:
            sides = (f"{value} on {named_ranks(ranks)}" for value, ranks in ranks_by_value.items())
            lines.append(f"  {key}: {'; '.join(sides)}")
    return lines
