"""Mixtures of experts (MoE)."""

from math import gcd

from msctx.config import ParallelMode
from msctx.dialects import ANY_TRAINER, GRAPH_TRAINER, Mcore, PyNative
from msctx.job import Job
from msctx.job.families import BIAS_CALLBACK
from msctx.rules.rule import Finding, Findings, nearest_divisors, rule
from msctx.rules.topics.examples import DP, EP, LAYERS, MODEL, MP, SEQUENCE_PARALLEL, SHARD_OPTIMIZER


@rule("error", bad={DP: 4, MP: 2}, good={SEQUENCE_PARALLEL: True}, example="moe", dialects=GRAPH_TRAINER)
def experts_need_sequence_parallel(job: Job) -> Findings:
    """Training a mixture of experts (MoE) with tensor parallelism needs sequence parallelism.

    MindFormers' message reads like a hint about speed, but it is an error.
    """
    setting = job.parallelism.sequence_parallel
    splits_tensors = job.compiler_shards and not job.task.infers and job.mesh.mp > 1
    if splits_tensors and not setting.value and job.model.expert_count:
        yield Finding(
            setting,
            "a MoE model with tensor parallelism needs sequence parallelism",
            {setting: True},
            safe=not setting.given,
        )


@rule(
    "error",
    bad={DP: 4, EP: 8},
    good={EP: 4},
    example="moe",
    dialects=ANY_TRAINER,
)
def expert_degree(job: Job) -> Findings:
    """`expert_parallel` takes its ranks from a stage's data- and tensor-parallel ranks, so it must divide dp x mp.

    In a PyNative file it must divide the ranks that share one copy of a stage's weights, which include cp.
    """
    mesh = job.mesh
    setting = job.parallelism.ep
    ranks = mesh.dp * mesh.mp
    description = f"dp {mesh.dp} x mp {mesh.mp}"
    if job.parallelism.dp_is == "derived":
        ranks = ranks * mesh.cp // job.weight_copies
        description = f"the {ranks} ranks that share a copy"
    if ranks % mesh.ep:
        fix = {setting: nearest_divisors(gcd(ranks, job.model.experts.count.otherwise(0)), mesh.ep)[0]}
        confirmed = job.task.use_legacy.if_known() is False or job.parallel_mode is ParallelMode.STAND_ALONE
        message = f"expert_parallel {mesh.ep} does not divide {description}"
        yield Finding(setting, message, fix, confirmed=confirmed)


@rule("error", bad={EP: 8, f"{MODEL}.num_experts": 4}, good={EP: 4}, example="moe", dialects=ANY_TRAINER)
def experts_per_rank(job: Job) -> Findings:
    """`expert_parallel` must divide the number of experts. In a dense mcore model it must be 1."""
    setting = job.parallelism.ep
    ep = job.mesh.ep
    if ep == 1:
        return
    experts = job.model.expert_count
    if not experts and job.model.code.conversion:
        yield Finding(setting, f"expert_parallel is {ep}, but the model has no experts", {setting: 1})
    elif experts % ep:
        fix = {setting: nearest_divisors(gcd(experts, job.mesh.dp * job.mesh.mp), ep)[0]}
        message = f"{experts} experts do not split over {ep} ranks"
        yield Finding(setting, message, fix, confirmed=bool(job.model.code.conversion))


@rule(
    "error",
    bad={EP: 4, f"{MODEL}.moe_token_dispatcher_type": "alltoall_deredundency"},
    good={f"{MODEL}.moe_token_dispatcher_type": "alltoall"},
    example="moe",
    dialects=(Mcore, PyNative),
)
def expert_dispatcher(job: Job) -> Findings:
    """`alltoall_deredundency` sends tokens host by host, so the expert degree must cover a host."""
    dispatcher = job.model.experts.dispatcher
    if dispatcher.if_known() != "alltoall_deredundency":
        return
    per_host = job.model.experts.devices_per_host.value
    if job.mesh.ep < per_host:
        message = f"this dispatcher needs expert_parallel of {per_host} or more, not {job.mesh.ep}"
        yield Finding(dispatcher, message, {dispatcher: "alltoall"})


@rule(
    "error",
    bad={f"{MODEL}.n_group": 3, f"{MODEL}.topk_group": 2},
    good={f"{MODEL}.n_group": 4},
    example="latent",
    dialects=(Mcore, PyNative),
)
def router_groups(job: Job) -> Findings:
    """With grouped routing, `n_group` must divide the experts, and `topk_group` must divide `num_experts_per_tok`."""
    experts = job.model.experts
    if job.task.infers or not (chosen := experts.groups_per_token.value):
        return
    groups = experts.groups.value
    count = job.model.expert_count
    per_token = experts.per_token.value
    if not groups or count % groups:
        message = f"{count} experts do not form {groups} equal groups"
        place = experts.groups if experts.groups.given else experts.count
        yield Finding(place, message, {experts.groups: max(nearest_divisors(count, groups))})
    elif chosen > groups or per_token % chosen:
        message = f"a token cannot take {per_token} experts evenly from {chosen} of {groups} groups"
        yield Finding(
            experts.groups_per_token, message, {experts.groups_per_token: gcd(per_token, min(chosen, groups))}
        )


@rule(
    "error",
    bad={LAYERS: 2, f"{MODEL}.first_k_dense_replace": 3},
    good={f"{MODEL}.first_k_dense_replace": 1},
    example="latent",
    dialects=(Mcore, PyNative),
)
def expert_layers(job: Job) -> Findings:
    """The pattern of dense and expert layers must fit the model, which has at most one MTP layer."""
    if job.task.infers:
        return
    model = job.model
    dense = job.model.experts.dense_layers
    pattern = job.model.experts.layer_pattern
    if model.mtp_layers.value > 1:
        yield Finding(model.mtp_layers, "MindFormers takes at most one MTP layer", {model.mtp_layers: 1})
    if dense.value > 0 and dense.value > model.layers.value:
        message = f"the model has {model.layers.value} layers, fewer than {dense.value} dense ones"
        yield Finding(dense, message, {dense: model.layers.value - 1})
    if dense.value < 0 and model.code.is_built_in and model.family.has_experts:
        yield Finding(dense, f"an mcore model cannot have {dense.value} dense layers; for none, write 0", {dense: 0})
    if isinstance(pattern.value, tuple) and len(pattern.value) != model.layers.value:
        layers = model.layers.value
        message = f"`moe_layer_freq` lists {len(pattern.value)} layers, but the model has {layers}"
        yield Finding(pattern, message, {pattern: [*pattern.value, *[1] * layers][:layers]})


@rule(
    "error",
    bad={f"{MODEL}.print_expert_load": True, SHARD_OPTIMIZER: True},
    good={f"{MODEL}.print_expert_load": False},
    example="moe",
    dialects=(Mcore,),
)
def expert_balancing(job: Job) -> Findings:
    """Expert relocation and `print_expert_load` need AdamW, `n_group: 1`, no optimizer sharding and no saving."""
    needs = {
        "AdamW without optimizer sharding": not job.optimizer.sharded.value and job.optimizer.name.value == "AdamW",
        f"`{job.model.experts.groups.name}: 1`": job.model.experts.groups.otherwise(None) in (0, 1),
        "a job without a CheckpointMonitor": all(each.class_name != "CheckpointMonitor" for each in job.components),
    }
    for setting in job.model.experts.load_balancing:
        if not (setting.value and not job.task.infers):
            continue
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            yield Finding(setting, f"`{setting.name}` needs {', and '.join(unmet)}", {setting: False})


@rule(
    "warning",
    bad={"callbacks": [{"type": "MFLossMonitor"}]},
    good={"callbacks": [{"type": "MFLossMonitor"}, {"type": BIAS_CALLBACK}]},
    example="latent",
    dialects=(Mcore,),
)
def expert_bias_never_moves(job: Job) -> Findings:
    """DeepSeek's router balances its experts with a bias that no gradient reaches. Only a callback moves it."""
    callbacks = [each for each in job.components if each.role == "callback"]
    has_bias = job.task.trainer.given and job.model.experts.has_bias.if_known() and job.model.expert_count
    if has_bias and callbacks and all(each.class_name != BIAS_CALLBACK for each in callbacks):
        if job.model.tuning.section.given:  # it then stays as it was, with the rest of the router
            return
        advice = f"add `- type: {BIAS_CALLBACK}` to `callbacks`, before the one that saves"
        yield Finding(
            callbacks[0].class_setting,
            "no callback moves the experts' bias, so nothing balances their load",
            advice=advice,
        )
