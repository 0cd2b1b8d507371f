"""Mixtures of experts."""

from math import gcd

from msctx.config import ParallelMode
from msctx.layout.job import Job
from msctx.rules.keys import DP, EP, MODEL, MP, SEQUENCE_PARALLEL, SHARD_OPTIMIZER
from msctx.rules.rule import Finding, Findings, nearest_divisors, rule

_EXPERTS = f"{MODEL}.num_experts"
_DISPATCHER = f"{MODEL}.moe_token_dispatcher_type"


def _trains_mcore(job: Job) -> bool:
    return job.is_mcore and not job.infers


@rule("error", bad={DP: 4, MP: 2}, good={SEQUENCE_PARALLEL: True}, example="moe")
def experts_need_sequence_parallel(job: Job) -> Findings:
    """Training a mixture of experts with tensor parallelism needs sequence parallelism.

    MindFormers words this as a hint about speed, but raises it.
    """
    applies = job.is_mindformers and job.compiler_shards and not job.infers and job.mesh.mp > 1
    if applies and not job.config[SEQUENCE_PARALLEL] and job.model.experts():
        message = "experts with tensor parallelism need sequence parallelism"
        yield Finding(SEQUENCE_PARALLEL, message, {SEQUENCE_PARALLEL: True})


@rule("error", bad={DP: 4, EP: 8}, good={EP: 4}, example="moe")
def expert_degree(job: Job) -> Findings:
    """The expert degree regroups a stage's data- and tensor-parallel ranks, so it must divide dp x mp."""
    mesh = job.mesh
    if job.is_mindformers and mesh.dp * mesh.mp % mesh.ep:
        ranks = mesh.dp * mesh.mp
        fix = {EP: nearest_divisors(gcd(ranks, job.model.count("experts", 0)), mesh.ep)[0]}
        confirmed = job.is_mcore or job.parallel_mode is ParallelMode.STAND_ALONE
        message = f"expert_parallel {mesh.ep} does not divide dp {mesh.dp} x mp {mesh.mp}"
        yield Finding(EP, message, fix, confirmed=confirmed)


@rule("error", bad={EP: 8, _EXPERTS: 4}, good={EP: 4}, example="moe")
def experts_per_rank(job: Job) -> Findings:
    """Each expert-parallel rank takes whole experts, and mcore refuses the degree in a dense model."""
    if not job.is_mindformers or (ep := job.mesh.ep) == 1:
        return
    experts = job.model.experts()
    if not experts and job.is_mcore:
        yield Finding(EP, f"expert_parallel is {ep}, but the model has no experts", {EP: 1})
    elif experts % ep:
        fix = {EP: nearest_divisors(gcd(experts, job.mesh.dp * job.mesh.mp), ep)[0]}
        yield Finding(EP, f"{experts} experts do not split over {ep} ranks", fix, confirmed=job.is_mcore)


@rule("error", bad={EP: 4, _DISPATCHER: "alltoall_deredundency"}, good={_DISPATCHER: "alltoall"}, example="moe")
def expert_dispatcher(job: Job) -> Findings:
    """`alltoall_deredundency` sends tokens host by host, so the expert degree must cover a host."""
    if job.is_mcore and job.config[_DISPATCHER] == "alltoall_deredundency":
        per_host = job.model.count("npu_nums_per_device", 8)
        if job.mesh.ep < per_host:
            message = f"this dispatcher needs expert_parallel of {per_host} or more, not {job.mesh.ep}"
            yield Finding(_DISPATCHER, message, {_DISPATCHER: "alltoall"})


@rule(
    "error",
    bad={f"{MODEL}.n_group": 3, f"{MODEL}.topk_group": 2},
    good={f"{MODEL}.n_group": 4},
    example="latent",
)
def router_groups(job: Job) -> Findings:
    """A router that picks groups first needs equal groups, and as many experts from each that it picks."""
    if not _trains_mcore(job) or not (chosen := job.model.count("chosen_groups", 0)):
        return
    model = job.model
    groups, experts, per_token = model.count("expert_groups"), model.experts(), model.count("chosen_experts")
    if experts % groups:
        key = model.key("expert_groups")
        message = f"{experts} experts do not form {groups} equal groups"
        yield Finding(key, message, {key: max(nearest_divisors(experts, groups))})
    elif chosen > groups or per_token % chosen:
        key = model.key("chosen_groups")
        message = f"a token cannot take {per_token} experts evenly from {chosen} of {groups} groups"
        yield Finding(key, message, {key: gcd(per_token, min(chosen, groups))})


@rule(
    "error",
    bad={f"{MODEL}.num_hidden_layers": 2, f"{MODEL}.first_k_dense_replace": 3},
    good={f"{MODEL}.first_k_dense_replace": 1},
    example="latent",
)
def expert_layers(job: Job) -> Findings:
    """The pattern of dense and expert layers must fit the model, which has one extra prediction at most."""
    if not _trains_mcore(job):
        return
    model = job.model
    if model.count("extra_predictions", 0) > 1:
        key = model.key("extra_predictions")
        yield Finding(key, "MindFormers predicts one extra token at most", {key: 1})
    dense, pattern = model.value("dense_layers"), model.value("moe_layer_freq")
    if isinstance(dense, int) and dense > 0 and dense > (layers := model.count("layers")):
        key = model.key("dense_layers")
        yield Finding(key, f"the model has {layers} layers, fewer than {dense} dense ones", {key: layers - 1})
    if isinstance(pattern, list | tuple) and len(pattern) != (layers := model.count("layers")):
        key = model.key("moe_layer_freq")
        message = f"`moe_layer_freq` lists {len(pattern)} layers, but the model has {layers}"
        yield Finding(key, message, {key: [*pattern, *[1] * layers][:layers]})


@rule(
    "error",
    bad={f"{MODEL}.print_expert_load": True, SHARD_OPTIMIZER: True},
    good={f"{MODEL}.print_expert_load": False},
    example="moe",
)
def expert_balancing(job: Job) -> Findings:
    """Moving experts, or printing their load, works only with AdamW and without optimizer sharding."""
    obstacle = job.config[SHARD_OPTIMIZER] or job.config["optimizer.type"] not in ("AdamW", None)
    for name in ("enable_expert_relocation", "print_expert_load"):
        if obstacle and _trains_mcore(job) and job.model.flag(name):
            message = f"`{name}` needs AdamW without optimizer sharding"
            yield Finding(job.model.key(name), message, {job.model.key(name): False})
