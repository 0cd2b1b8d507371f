"""Leaves MindFormers as its own builder would, for a user who has imported it.

Its trainer reads the config that it was given, some environment variables, and singletons whose
constructors would set MindSpore up a second time. Those are therefore filled in by hand.
"""

import os
import re
import sys
from collections.abc import Mapping, MutableMapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from msctx.config import Config, ParallelMode
from msctx.config.schema.options import OPTIONS
from msctx.config.tree import lookup, nested, thaw
from msctx.diagnostics import SetupError
from msctx.host.fault_tolerance import FaultTolerance
from msctx.job import Job

if TYPE_CHECKING:
    from msctx.runtime.context import Context

_TESTED_RELEASES = ("1.6", "1.7", "1.8", "1.9", "2.0", "2.1")  # 2.0's builder has the source of 1.9's and 2.1's
_PRECISION_SWITCHES = ("train_precision_sync", "infer_precision_sync")


def untested_release() -> str | None:
    """Why the imported MindFormers is not one that the bridge is tested with."""
    if "mindformers" not in sys.modules or _release() in _TESTED_RELEASES:
        return None
    return f"msctx works with MindFormers {_TESTED_RELEASES[0]} to {_TESTED_RELEASES[-1]}, and this is {_release()}"


def refuse_unknown_release() -> None:
    if reason := untested_release():
        raise SetupError(f"{reason}; install one of those, or call MindFormers' own build_context")


def has_context() -> bool:
    return bool(_builder().Context.is_exists())


def singleton() -> Any:
    return _builder().Context()


def prepare(config: Config) -> None:
    """MindFormers' builder exports some variables before anything starts."""
    if "mindformers" in sys.modules:
        _settings_operator(config)


def start_fault_tolerance(config: Config) -> None:
    """MindFormers does this once the device is set, and before communication starts."""
    restarts = FaultTolerance.of(os.environ).replaces_one_rank
    if restarts and "mindformers" in sys.modules and _builder().check_tft_valid():
        import_module("mindspore.utils")._tft_handler.init(config=_settings_operator(config).config)


def hand_over(context: "Context", source: object, overrides: Mapping[str, Any]) -> None:
    if isinstance(source, MutableMapping):
        source.update(local_rank=context.rank_id, device_num=context.device_num)
    if "mindformers" not in sys.modules:
        return
    if isinstance(source, import_module("mindformers").MindFormerConfig):
        _respell(source, context.plan.job, resolved(context), overrides)
    if not has_context():
        _fill_singleton(context)


def resolved(context: "Context") -> Config:
    """The config with numbers in place of degrees that were `auto` or reduced."""
    job = context.plan.job
    degrees = {job.parallelism.mp: job.degrees.mp, job.parallelism.cp: job.degrees.cp}
    return context.config.with_values({setting.key: degree for setting, degree in degrees.items() if setting.given})


def _release() -> str:
    return ".".join(str(getattr(sys.modules["mindformers"], "__version__", "unknown")).split(".")[:2])


def _builder() -> Any:
    return import_module("mindformers.core.context.build_context")


def _settings_operator(config: Config) -> Any:
    """MindFormers' own settings object exports the variables of its release. Determinism is in the plan."""
    tree = config.to_dict()
    sections = (tree, tree.get("context", {}))
    switches = {name: part.pop(name) for part in sections for name in _PRECISION_SWITCHES if name in part}
    operator = _builder().MFContextOperator(import_module("mindformers").MindFormerConfig(**tree))
    vars(operator).update(switches)
    return operator


def _respell(source: Any, job: Job, config: Config, overrides: Mapping[str, Any]) -> None:
    """The trainer must see the job that was set up, and it would take "4" for text and "false" for true."""
    source.setdefault("parallel_config", type(source)())
    trainer_reads = [key for key in OPTIONS if key.partition(".")[0] != "context" and key != job.parallelism.mode.key]
    for key in (*(key for key in trainer_reads if isinstance(lookup(source, key), str | int)), *overrides):
        if lookup(source, key) != thaw(config[key]):
            key = re.split(r"\.\d+(?:\.|$)", key)[0]  # MindFormers cannot reach into a list, so it gets all of it
            source.merge_from_dict({key: thaw(config[key])})


def _fill_singleton(context: "Context") -> None:
    builder = _builder()
    plan = context.plan
    mode = plan.job.parallelism.mode
    full_batch = plan.job.batch.full_batch
    final = {
        plan.job.device.mode.key: plan.context["mode"],
        mode.key: mode.value.value,
        full_batch.key: plan.auto_parallel.get("full_batch", full_batch.value),
    }
    tree = nested(final, onto={"parallel_config": {}, **resolved(context).to_dict()})
    config = import_module("mindformers").MindFormerConfig(**tree)

    mindspore_operator = object.__new__(builder.MSContextOperator)
    mindspore_operator.config = config
    if hasattr(builder, "_MSContextApplier"):  # before 1.9, `get_context` asks MindSpore itself
        mindspore_operator.context_applier = _applier(plan.context)

    instance = builder.Context.__new__(builder.Context)
    vars(instance).update(
        rank_id=context.rank_id,
        device_num=context.device_num,
        config=config,
        mf_ctx_opr=_settings_operator(context.config),
        ms_ctx_opr=mindspore_operator,
        parallel_opr=builder.ParallelOperator(config),
        _initialized=True,
        _initailed=True,  # as it is spelt before 1.9
    )
    stand_alone = plan.job.parallel_mode is ParallelMode.STAND_ALONE
    make_groups = getattr(instance.parallel_opr, "_set_manmul_parallel", None)  # new in 1.7
    if plan.joined and stand_alone and plan.job.parallelism.dp_is == "fixed" and make_groups:
        make_groups()


def _applier(settings: Mapping[str, Any]) -> Any:
    applier = _builder()._MSContextApplier()
    vars(applier).update(thaw(settings))
    speed_up = applier._read_speed_up_json(settings.get("ascend_config", {}).get("parallel_speed_up_json_path"))
    if "dataset_broadcast_opt_level" not in settings:
        applier.dataset_broadcast_opt_level = int(speed_up.get("dataset_broadcast_opt_level") or 0)
    return applier
