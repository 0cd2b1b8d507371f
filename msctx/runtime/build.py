"""`build_context`: refuse, plan, then apply."""

import os
import pkgutil
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from msctx.config import Config, Source, load_config, read_config
from msctx.config.schema.options import APPLIED_KEYS
from msctx.diagnostics import MsctxError, SetupError, raise_errors, to_yaml
from msctx.dialects import communicates, make_job
from msctx.host.process import CONFIG_VARIABLE, REHEARSAL_VARIABLE, Launcher, Process, detect_process
from msctx.host.versions import judge_mindspore, mindspore_release, mindspore_version
from msctx.job import Job
from msctx.job.registry import installed_release, own_sources
from msctx.rules import check_job
from msctx.runtime import bridge
from msctx.runtime.plan import Plan, Step, make_plan
from msctx.runtime.plan.binding import BIND, binding_steps
from msctx.runtime.plan.planner import COMPARE, INIT
from msctx.runtime.rehearsed import rehearsal_overrides
from msctx.system.log import logger, report

if TYPE_CHECKING:
    from msctx.runtime.context import Context

_built: "Context | None" = None  # MindSpore can be set up only once in a process
_lock = threading.RLock()

# Each is shown the config that a rehearsed script has brought, before it is redirected.
BEFORE_BUILDING: list[Callable[[Mapping[Any, Any]], None]] = []


def build_context(cfg: Source | None = None, *, overrides: Mapping[str, Any] | None = None) -> "Context":
    """Set this process up as one rank of the job that `cfg` describes.

    `cfg` is a YAML or JSON path, a dict, a Namespace, a dataclass, a MindFormerConfig or a TrainingArguments; with
    none, it is what `msctx launch` was given. `overrides` maps dotted keys to values. A ConfigError holds all of the
    config's errors and comes before any side effect; a SetupError means that this process or host is at fault.
    """
    global _built
    source = _launched_config() if cfg is None else cfg
    with _lock:
        config = read_config(source, overrides)
        rehearsal = _rehearsal_overrides(config)
        config = read_config(config, rehearsal)
        if _built is None:
            if warning := judge_mindspore(mindspore_version()):
                logger.warning("%s", warning)
            bridge.refuse_unknown_release()
            _built = _apply(_checked_plan(config, _this_process(config)))
        else:
            _take_again(_built, config)
        bridge.hand_over(_built, cfg, {**(overrides or {}), **rehearsal})
        return _built


def init_context(
    use_parallel: bool = False, context_config: Any = None, parallel_config: Any = None
) -> tuple[int, int]:
    """MindFormers' older entry point. The two sections are dicts, or its ContextConfig and ParallelContextConfig.

    Returns `(rank_id, device_num)`.
    """
    context = build_context({"use_parallel": use_parallel, "context": context_config, "parallel": parallel_config})
    return context.rank_id, context.device_num


def bind_without_building(cfg: Source) -> Job:
    """Binds the CPUs for a trainer that sets MindSpore up by itself."""
    from msctx.runtime.affinity import bind_rank

    config = read_config(cfg)
    process = _this_process(config)
    job = make_job(config, process.world_size)
    for step in binding_steps(job, process, os.environ):
        bind_rank(*step.args, **step.kwargs)
    return job


def substitute_overrides(cfg: Source) -> dict[str, Any]:
    """In MindFormers' place, every rank must decide alike whether to refuse, whatever files its own host has."""
    ignored = [*read_config(cfg).ignored, "missing-path"]
    if path := os.environ.get(CONFIG_VARIABLE):
        ignored += read_config(path).ignored
    return {make_job(read_config(cfg)).own.ignore.key: sorted(set(ignored))}


def refusal(cfg: Source, overrides: Mapping[str, Any]) -> str | None:
    """What `build_context` would refuse before its first side effect."""
    from msctx.runtime import device

    try:
        judge_mindspore(mindspore_version())
        config = read_config(cfg, overrides)
        plan = _checked_plan(read_config(config, _rehearsal_overrides(config)), _this_process(config), quiet=True)
        device.refuse_if_unusable(plan.context["device_target"])
    except MsctxError as error:
        return f"msctx would refuse this job:\n{error}"
    return None


def _launched_config() -> str:
    if path := os.environ.get(CONFIG_VARIABLE):
        return path
    raise SetupError("build_context() has no config: pass one, or start with `msctx launch FILE -- SCRIPT`")


def _rehearsal_overrides(config: Config) -> dict[str, Any]:
    if not (folder := os.environ.get(REHEARSAL_VARIABLE)):
        return {}
    for notify in BEFORE_BUILDING:
        notify(config.tree)
    plans_memory = os.environ["MS_SIMULATION_LEVEL"] != "0"
    ignored = read_config(_launched_config()).ignored
    return rehearsal_overrides(config, folder, plans_memory=plans_memory, ignore=ignored)


def _this_process(config: Config) -> Process:
    return detect_process(os.environ, communicates=communicates(config))


def _checked_plan(config: Config, process: Process, *, quiet: bool = False) -> Plan:
    ranks = None if process.launcher is Launcher.NONE else process.world_size
    job = make_job(
        config,
        ranks,
        mindspore=mindspore_release(),
        on_its_host=True,
        mindformers=installed_release(),
        sources=own_sources(),
    )
    diagnostics = check_job(job).diagnostics
    raise_errors(diagnostics)
    if job.parallelism.enabled.value and process.launcher is Launcher.NONE:
        raise SetupError(
            "`use_parallel` is true, but no launcher started this process: run it with "
            "`msctx launch FILE -- SCRIPT`, msrun or mpirun, or set `use_parallel: false`"
        )
    if process.is_scheduler and not _has_device(job):  # it computes nothing, and may have a host to itself
        job = job.with_values({job.device.target.key: "CPU"})
    plan = make_plan(job, process, os.environ)
    if not quiet:
        for_all_ranks = diagnostics if process.rank == 0 else ()
        for diagnostic in (*for_all_ranks, *plan.notes):
            report(diagnostic)
    return plan


def _has_device(job: Job) -> bool:
    from msctx.runtime import device

    return device.is_here(job.device.target.value)


def _apply(plan: Plan) -> "Context":
    from msctx.runtime import device
    from msctx.runtime.context import Context

    device.refuse_if_unusable(plan.context["device_target"])
    bridge.prepare(plan.job.config)
    results = {step.call: _run(step, plan) for step in plan.setup}
    if INIT in results and not plan.process.is_scheduler:
        rank, world_size = device.rank_and_world_size()
        if (rank, world_size) != (plan.process.rank, plan.process.world_size):
            plan = _checked_plan(plan.job.config, plan.process.as_rank(rank, world_size))
            results |= {step.call: _run(step, plan) for step in plan.setup if step.call == BIND}
    for step in plan.joined:
        _run(step, plan)
    binding = results.get(BIND)
    return Context(plan, binding and binding.settled())


def _run(step: Step, plan: Plan) -> Any:
    try:
        if step.call == INIT:
            bridge.start_fault_tolerance(plan.job.config)
        function = pkgutil.resolve_name(step.call)
        return function(plan) if step.call == COMPARE else function(*step.args, **step.kwargs)
    except MsctxError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().split("\n\n")[0]
        joining = f"rank {plan.rank} could not join {plan.process.launcher.value}"
        what = joining if step.call == INIT else f"{step.call} failed"
        raise SetupError(f"{what}: {cause}") from error


def _take_again(built: "Context", config: Config) -> None:
    """A notebook's cell may run again with another learning rate. What has been applied must stay as it is."""
    changed = built.config.differences(load_config(config))
    # The first call may have written resolved degrees back into the caller's config.
    unresolved = bridge.resolved(built).differences(config)
    changed = [key for key in changed if key in unresolved]
    if keys := [key for key in changed if key.partition(".")[0] in APPLIED_KEYS]:
        changes = ", ".join(f"`{key}` was {to_yaml(built.config[key])}, now {to_yaml(config[key])}" for key in keys[:5])
        raise SetupError(f"this process is set up already, and MindSpore cannot be set up twice: {changes}")
    if changed:
        built.plan = replace(built.plan, job=_checked_plan(config, built.plan.process, quiet=True).job)
