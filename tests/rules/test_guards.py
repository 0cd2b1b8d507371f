"""The conditions that were read from MindFormers' source, and what answers for those that are not plain."""

import ast
import runpy
import sys

import pytest

from msctx import check
from msctx.config.schema.guards import Guard, Undecided, other_guards
from msctx.config.schema.releases import TESTED_RELEASE
from msctx.config.schema.source import Classes
from msctx.rules.engine import known_codes
from tests.support import MODEL, ROOT, small_job

_POST_INIT = "TransformerConfig.__post_init__"
_RULES = "TransformerConfig._validate_param_init_std_rules"
RULES = {
    "missing-path": [
        "ADGenDataLoader.__new__ 1",
        "ToolAlpacaDataLoader.__new__ 1",
        "build_tokenizer 2",
        "check_and_add_vocab_file_path 2",
    ],
    "data-handlers": ["HFDataLoader.process_dataset 1", "HFDataLoader.process_dataset 2", "build_tokenizer 1"],
    "expert-degree": ["FFNGroupedGEMM.shard 1"],
    "heads-per-rank": ["MultiLatentAttention.__init__ 3", f"{_POST_INIT} 6"],
    "muon-sharding": ["Muon._initialize_parallel_config 1", "Muon._initialize_parallel_config 2"],
    "muon-needs-latent": ["Muon._verify_model 2", "Muon._verify_model 3"],
    "wrong-value": [
        *("TrainingStateMonitor._check_attr_formats 1", "TrainingStateMonitor._check_attr_formats 2"),
        *(
            "TrainingStateMonitor._init_config 2",
            "TopKRouter.__init__ 1",
            "convert_mstype 1",
            "convert_str_to_mstype 2",
        ),
    ],
    "bad-value": ["get_aux_loss_scale 1", "get_dp_from_dataset_strategy 1"],
    "experts-per-rank": [f"{_POST_INIT} 13"],
    "expert-dispatcher": [f"{_POST_INIT} 14"],
    "model-unsupported": [f"{_POST_INIT} 20", f"{_POST_INIT} 21"],
    "expert-layers": [f"{_POST_INIT} 32"],
    "zero-bubble": [f"{_POST_INIT} {number}" for number in (42, 43, 44, 45)],
    "needs-flash-attention": [f"{_POST_INIT} 7"],
    "slice-activation": [f"{_POST_INIT} 46"],
}
WAIVERS = {
    "the trainer passes the column names itself": ["ADGenDataLoader.__new__ 3", "ADGenDataLoader.__new__ 4"],
    "multi-modal and mixed loaders are left to the rehearsal": [
        *("BaseMultiModalDataLoader.__new__ 1", "validate_dataset_ratios 1", "validate_dataset_ratios 2"),
        "validate_nums_per_dataset 2",
    ],
    "no config can cause it": [
        *("HFDataLoader._process_custom 1", "MultiLatentAttention.__init__ 1", "MultiLatentAttention.__init__ 2"),
        *("PretrainedConfig.__init__ 1", "MFPipelineWithLossScaleCell.__init__ 2"),
    ],
    "the trainer chooses this wrapper only for a pipeline that the compiler shards": [
        "MFPipelineWithLossScaleCell.__init__ 1"
    ],
    "the trainer turns sequence parallelism off first": [f"{_POST_INIT} 1"],
    "it depends on the host's variables": ["SDCMonitor.__init__ 1"],
    "only a dry run raises it": [f"{_POST_INIT} 34", f"{_POST_INIT} 35"],
    "a legacy tokenizer's class may have a file of its own": ["check_and_add_vocab_file_path 1"],
    "the stable rank's monitor is left to the rehearsal": [
        *("TrainingStateMonitor._init_stable_rank_config 1", "TrainingStateMonitor._init_stable_rank_config 2"),
        "TrainingStateMonitor.__init__ 2",
    ],
    "sparse attention, YOCO and seqpipe with experts are left to the rehearsal": [
        *(f"{_POST_INIT} {number}" for number in (10, 48, 49, 50)),
        "TopKRouter.__init__ 2",
    ],
    "another dispatcher on one device is left to the rehearsal": ["FFNGroupedGEMM.__init__ 2"],
    "the entries of `param_init_std_rules` are left to the rehearsal": [
        *(f"{_RULES} {number}" for number in (2, 3, 4, 5)),
        *(f"TransformerConfig.validate_rule_target_pattern {number}" for number in (1, 2, 3)),
    ],
}
SOURCE = """
KINDS = ("a", "b")
def positive(value):
    if value is None:
        return 1
    if value <= 0:
        raise ValueError
    return value
class Thing:
    def __init__(self, size=None, kind="a", strict=False, **kwargs):
        self.size = positive(size)
        if strict:
            kind = kind.lower()
        assert kind in KINDS
        if kwargs.get("parts", 1) > self.size:
            raise ValueError
        for name in kind:
            if name == "z":
                raise ValueError
"""


def test_each_guard_that_is_not_plain_has_a_rule_or_a_waiver():
    answered = [place for places in (*RULES.values(), *WAIVERS.values()) for place in places]
    assert sorted(answered) == other_guards(TESTED_RELEASE)
    assert set(RULES) - set(known_codes()) == set()


@pytest.mark.parametrize("size", [None, -1, 0, 2])
@pytest.mark.parametrize(("kind", "strict"), [("a", False), ("B", False), ("B", True), ("c", True)])
@pytest.mark.parametrize("more", [{}, {"parts": 2}, {"parts": 3}])
def test_the_conditions_fire_exactly_where_the_source_raises(size, kind, strict, more, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "scripts"), *sys.path])
    modules = [ast.parse(SOURCE)]
    found, _ = runpy.run_path(str(ROOT / "scripts/guards.py"))["Reader"](Classes(modules), modules).read(
        "Thing", "__init__"
    )
    assert [each.is_plain for each in found] == [True, True, True, False]
    given = {"size": size, "kind": kind, "strict": strict, **more}

    def argument(name, *default):
        if name not in given and not default:
            raise Undecided
        return given.get(name, *default)

    (tmp_path / "thing.py").write_text(SOURCE)
    try:
        raises = not runpy.run_path(str(tmp_path / "thing.py"))["Thing"](**given)
    except (ValueError, AssertionError):
        raises = True
    assert any(Guard(each.place, each.conditions).fires(argument) for each in found) == raises


@pytest.mark.parametrize(
    ("kind", "changes", "code", "message"),
    [
        ("latent", {"optimizer": {"type": "Muon", "swap": True}}, "refused-value", "`swap` is true"),
        ("latent", {f"{MODEL}.rotary_interleaved": True}, "refused-value", "`rotary_interleaved` is true"),
        ("latent", {f"{MODEL}.apply_rope_fusion": True}, "refused-value", "`apply_rope_fusion` is true"),
        ("moe", {f"{MODEL}.add_bias_linear": True}, "refused-value", "`add_bias_linear` is true"),
        ("dense", {f"{MODEL}.window_size": [-2, 0]}, "refused-value", "(-2) is below -1"),
        ("dense", {"monitor_config": {"monitor_on": True, "invert": 1}}, "refused-value", "`invert` (1) is no bool"),
    ],
)
def test_a_refusal_names_the_key_and_its_value(kind, changes, code, message):
    (error,) = check(small_job(kind, changes), mindformers="1.9").errors
    assert error.code == code
    assert message in error.message
    assert check(small_job(kind, changes), mindformers="1.9", ignore=[code]).errors == ()
