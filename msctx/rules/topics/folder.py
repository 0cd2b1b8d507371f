"""The model that the job builds, against the config.json beside the weights that it loads."""

from collections.abc import Iterator
from typing import Any

from msctx.config.document import read_document
from msctx.diagnostics import ConfigError, to_yaml
from msctx.dialects import GRAPH_TRAINER, Mcore
from msctx.huggingface.architecture import NotCovered, architecture_of
from msctx.huggingface.differences import hidden_token, hugging_face_folder, other_hyperparameters, scrambling_layouts
from msctx.job import Job
from msctx.job.config_json import in_older_form, is_plain
from msctx.job.families import family_called
from msctx.job.sections import Setting
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import FINE_TUNES, LOADS_HUGGING_FACE, MODEL
from msctx.system import headers


def _stored(job: Job) -> dict[str, Any]:
    """The result is empty where the job reads no folder that has a config.json."""
    if job.model.stored:
        return {name: setting.value for name, setting in job.model.stored.items()}
    if job.weights and job.weights.path and (job.weights.path / "config.json").is_file():
        try:
            return read_document(job.weights.path / "config.json").tree
        except ConfigError:
            return {}  # the job does not read it
    return {}


@rule(
    "error",
    bad={"run_mode": "predict", "pretrained_model_dir": "saved_by_transformers_5"},
    good={f"{MODEL}.rope_theta": 1000000},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def setting_lost(job: Job) -> Findings:
    """The model's config.json has a setting that MindFormers does not read, so the job runs with another value.

    transformers 5 moves `rope_theta` and `rope_scaling` into `rope_parameters`, and a legacy model reads no
    config.json at all. Qwen2's biases are stated nowhere. A value that the config gives itself is taken as meant.
    """
    stored = in_older_form(_stored(job))
    model = job.model
    if not model.code.is_built_in or not job.weights:
        return
    has_bias = model.family.has_qkv_bias or family_called(stored.get("model_type")).has_qkv_bias
    if has_bias and not model.qkv_bias.given and not model.qkv_bias.value:
        message = f"these weights have biases in their attention, which are not loaded without `{model.qkv_bias.name}`"
        yield Finding(job.weights.setting, message, {model.qkv_bias: True})
    settings: dict[str, Setting[object]] = {
        "rope_theta": model.rope.base,
        "num_experts": model.experts.count,
        "partial_rotary_factor": model.rope.share,
        "rope_scaling": model.rope.scaling,
    }
    for name, setting in settings.items():
        wanted = stored.get(name)
        used = setting.if_known()
        if wanted is None or setting.given or setting.state == "unusable" or wanted == used:
            continue
        is_stated = name == "rope_scaling" and (model.rope.kind.given and model.rope.kind.value != "rope")
        if not is_stated and (used is not None or name == "rope_scaling"):
            message = f"{job.weights.name} has `{name}: {to_yaml(wanted)[:80]}`, but the job builds its model with "
            message += "none" if name == "rope_scaling" else to_yaml(used)
            is_same_form = name != "rope_scaling" or model.code.conversion
            advice = "" if is_same_form else "give it as `extend_method` and `scaling_factor`, as `msctx init` does"
            yield Finding(job.weights.setting, message, {setting: wanted} if is_same_form else {}, advice)


@rule(
    "error",
    bad={**FINE_TUNES, f"{MODEL}.pad_token_id": 2},
    good={f"{MODEL}.pad_token_id": -1},
    dialects=GRAPH_TRAINER,
    after_setup=True,
)
def token_hidden(job: Job) -> Findings:
    """Where the data brings no attention mask, MindFormers hides each `pad_token_id` from attention.

    That changes the model if the id is also a real token: an end token, or 0, which is a legacy model's default.
    With -1 nothing is hidden. Padding at the end of a row does no harm, as long as its labels are -100.
    """
    if job.task.trains and job.model.code.is_built_in and (folder := job.pretrained_folder):
        for difference in hidden_token(job, folder):
            yield Finding(_given_or_weights(job, difference.setting), difference.message, difference.fix)


@rule(
    "error",
    bad={
        **FINE_TUNES,
        "use_legacy_format": False,
        f"{MODEL}.use_interleaved_weight_layout_mlp": False,
    },
    good={f"{MODEL}.use_interleaved_weight_layout_mlp": True},
    dialects=(Mcore,),
    after_setup=True,
)
def weights_scrambled(job: Job) -> Findings:
    """With `use_legacy_format: false`, Hugging Face's weights are always fused in the interleaved layout.

    A model that is built for another layout loads every tensor, and then reads their rows in the wrong order.
    """
    may_be_hugging_faces = job.weights and job.weights.content == "model" and not job.weights.path
    if job.task.trains and job.model.code.is_built_in and (may_be_hugging_faces or hugging_face_folder(job)):
        for difference in scrambling_layouts(job):
            yield Finding(_given_or_weights(job, difference.setting), difference.message, difference.fix)


@rule(
    "error",
    bad={"load_checkpoint": "ends_with_2", **LOADS_HUGGING_FACE},
    good={f"{MODEL}.rms_norm_eps": 1e-5},
    dialects=GRAPH_TRAINER,
    after_setup=True,
    is_last_resort=True,
)
def model_differs(job: Job) -> Findings:
    """The job loads a Hugging Face folder into a model with other settings than the folder's, so the logits change.

    Where the config itself gives the other value, that may be meant, and it is a warning. A rehearsal fails on it
    all the same, unless `different-numbers` is ignored.
    """
    if not job.weights or not job.weights.path or not headers.tensors_in(job.weights.path):
        return
    if not job.model.code.is_built_in or job.checkpoints.resumes:
        return
    try:
        model = architecture_of(_stored(job), strict=False)
    except NotCovered:
        return
    for difference in other_hyperparameters(job, model):
        setting = difference.setting
        advice = "" if difference.fix else "give them the values of config.json, as `msctx init` does"
        is_lost = not setting.given and job.task.trains
        if setting.given or difference.fix:  # `setting-lost` has the scaling that a config leaves out
            yield Finding(setting, difference.message, difference.fix, advice, confirmed=is_lost)


def _given_or_weights(job: Job, setting: Setting[Any]) -> Setting[Any]:
    return setting if setting.given or not job.weights else job.weights.setting


@rule(
    "warning",
    bad={"pretrained_model_dir": "with_sliding_window"},
    good={"pretrained_model_dir": None},
    dialects=(Mcore,),
)
def feature_not_built(job: Job) -> Findings:
    """The model's config.json turns on a feature, such as a sliding window, that MindFormers' class leaves out."""
    if job.weights and job.model.code.is_built_in:
        for name, value in _unbuilt_features(job, in_older_form(_stored(job))):
            message = f"{job.model.code.name} is built without `{name}: {to_yaml(value)[:60]}` of {job.weights.name}"
            yield Finding(job.weights.setting, message, advice="use this model only if it can do without that")


def _unbuilt_features(job: Job, stored: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    conversion = job.model.code.conversion
    built = {*(conversion.fields if conversion else stored), "head_dim"}
    if job.task.trains:
        built.discard("partial_rotary_factor")
    if not job.model.family.has_only_qkv_bias:
        built.discard("attention_bias")  # which the output layer has too
    return ((name, value) for name, value in stored.items() if name not in built and is_plain(name, stored) is False)


@rule(
    "error",
    bad={"pretrained_model_dir": "saved_by_transformers_5", f"{MODEL}.rope_theta": 1000000},
    good={"pretrained_model_dir": None},
    dialects=(Mcore,),
    after_setup=True,
)
def folder_key(job: Job) -> Findings:
    """MindFormers reads the config.json in `pretrained_model_dir` as part of the config, and may refuse its keys.

    Newer releases of transformers write some that it does not know, such as `dtype`.
    """
    model = job.model
    release = job.registry.release
    if not model.code.is_built_in or not release.since("1.7"):
        return
    if refused := [
        model.stored[key] for key in release.refused_keys(model.family.name, model.stored, trains=job.task.trains)
    ]:
        names = ", ".join(f"`{each.name}`" for each in refused)
        advice = "remove them from it"
        if job.task.trains:
            advice += "; or let `msctx init` write a config that does not read that file"
        message = f"MindFormers {release.name} refuses {names} in this config.json"
        yield Finding(refused[0], message, advice=advice)
