"""Which policy and which mesh a call of `shard` means."""

from collections.abc import Mapping
from typing import Any

from msctx.config import Mode
from msctx.job import Job
from msctx.job.mesh import Mesh
from msctx.sharding import Policy, PolicyError, model_plan


def resolved(job: Job, net: object, policy: Policy | str | None) -> Policy:
    """A policy that names no `state` gets the config's. One from the config that has no styles gets the model's."""
    if policy is not None and not isinstance(policy, Policy | str):
        raise PolicyError(f"the policy is a {type(policy).__name__}; pass a msctx.Policy, or the name of a network")
    chosen = policy if isinstance(policy, Policy) else configured(job, policy)
    if chosen.state is None and job.device.mode.value is Mode.PYNATIVE_MODE:
        chosen |= Policy(state=_section(job).get("state"))
    mesh = mesh_of(job, chosen)
    if isinstance(policy, Policy) or chosen.styles or mesh.size == mesh.dp:
        return chosen
    if mesh.mp > 1 and (plan := model_plan.policy_of(net, mesh.mp)):
        return chosen | plan
    if not (chosen.stages or chosen.recompute):
        raise PolicyError(
            f"nothing says how to split {type(net).__name__} over {mesh}: it carries no plan for that, and the config "
            f"has no policy under `{job.own.sharding.key}`; add one, or pass a Policy"
        )
    return chosen


def configured(job: Job, name: str | None) -> Policy:
    networks = _section(job).get("networks") or {}
    if name is not None and name not in networks:
        key = f"{job.own.sharding.key}.networks.{name}"
        raise PolicyError(f"the config has no policy under `{key}`; add one, or pass a Policy")
    policy = Policy.from_mapping(_section(job) if name is None else networks[name] or {})
    policy.network = name
    return policy


def mesh_of(job: Job, policy: Policy) -> Mesh:
    try:
        return job.network_mesh(policy.model_parallel, policy.context_parallel)
    except ValueError as error:
        raise PolicyError(str(error)) from None


def _section(job: Job) -> Mapping[str, Any]:
    return job.own.sharding.value or {}
