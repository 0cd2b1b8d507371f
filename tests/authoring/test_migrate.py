"""A migrated job is the same job, by the real loader and trainers, and nothing is dropped in silence."""

import pytest

from msctx import api, check
from msctx.config import read_config
from msctx.config.tree import leaves
from msctx.diagnostics import MsctxError
from tests.dialects.pynative_oracles import changed, loader_verdicts, trainer_verdicts
from tests.support import MODEL, SHARED, msctx, needs_mindformers, needs_shared, python, rehearse, small_job, write_yaml

CONFIGS = SHARED / "mindformers-configs"
MUST_STAY = ("parameters", "global_batch", "seq_length", "max_grad_norm", "seed", "optimizer.", "lr_schedule.")
MOVES = [
    ("r1.5.0/research/deepseek3/deepseek3_671b/pretrain_deepseek3_671b.yaml", "mcore"),
    ("r1.5.0/research/deepseek3/deepseek3_671b/pretrain_deepseek3_671b.yaml", "pynative"),
    ("r1.5.0/research/deepseek3/deepseek3_671b/finetune_deepseek3_671b.yaml", "mcore"),
    ("r1.9.0/research/telechat3/telechat3-36b/finetune_telechat3_36b.yaml", "mcore"),
    ("r1.9.0/configs/deepseek3/pretrain_deepseek3_12b_16p_pp16.yaml", "pynative"),
    ("r1.9.0/configs/deepseek3/pretrain_deepseek3_671b.yaml", "pynative"),
    ("r1.9.0/configs/qwen3/pretrain_qwen3_32b_4k.yaml", "pynative"),
    ("2.1.0/configs/deepseek3/pretrain_deepseek3_1b_8p_pynative.yaml", "mcore"),
]


def changes(first, second, **options):
    return {each.name: (each.before, each.after) for each in api.diff(first, second, **options).changes}


@needs_shared
@pytest.mark.parametrize(("name", "target"), MOVES)
def test_a_shipped_job_stays_the_same(tmp_path, name, target):
    result = api.migrate(CONFIGS / name, to=target, output=tmp_path / "new.yaml")
    assert [each for each in result.changes if each.name.startswith(MUST_STAY)] == []
    sizes = [
        api.diff(each, {}, world_size=result.world_size).changes for each in (CONFIGS / name, tmp_path / "new.yaml")
    ]
    assert len({each.before for found in sizes for each in found if each.name == "parameters"}) == 1
    assert check(tmp_path / "new.yaml", world_size=result.world_size, ignore=["missing-file"]).ok
    assert target == "mcore" or loader_verdicts([tmp_path / "new.yaml"]) == ["loads"]
    assert any("weights" in note or "safetensors" in note for note in result.notes)


@needs_shared
def test_every_key_changes_the_result_or_is_listed(tmp_path):
    source = CONFIGS / "r1.9.0/configs/deepseek3/pretrain_deepseek3_12b_16p_pp16.yaml"
    output, silent = tmp_path / "new.yaml", []
    dropped = api.migrate(source, to="pynative", output=output).dropped
    text = output.read_text()
    for key, value in leaves(read_config(source).to_dict()):
        if type(value) in (bool, int, float) and key not in dropped:
            other = not value if type(value) is bool else 2 * abs(value) + 1
            try:
                result = api.migrate(source, to="pynative", output=output, force=True, overrides={key: other})
                silent += [key] * (output.read_text() == text and key not in result.dropped)
            except MsctxError:
                continue
    assert not silent, silent


@needs_shared
@pytest.mark.parametrize(
    ("name", "target", "words"),
    [
        ("r1.9.0/research/llama3_1/llama3_1_70b/finetune_llama3_1_70b.yaml", "mcore", "LlamaForCausalLM"),
        ("r1.9.0/configs/qwen3_moe/pretrain_qwen3_30b_a3b_4k.yaml", "pynative", "Qwen3MoeForCausalLM"),
        ("2.1.0/configs/deepseek4/pretrain_deepseek4_flash.yaml", "mcore", "DeepseekV4ForCausalLM"),
    ],
)
def test_a_model_that_the_target_cannot_train_is_refused_by_name(tmp_path, name, target, words):
    result = msctx("migrate", CONFIGS / name, "--to", target, "--output", tmp_path / "new.yaml")
    assert (result.returncode, words in result.stderr, list(tmp_path.iterdir())) == (1, True, [])


@needs_shared
@needs_mindformers
@pytest.mark.slow
@pytest.mark.parametrize("name", ["clean", "clean-pipeline"])
def test_both_real_trainers_build_the_same_model_there_and_back(tmp_path, name):
    python(SHARED / "tools/make_corpus.py", "data", cwd=tmp_path)
    first = write_yaml(tmp_path / "first.yaml", changed(name, {}))
    api.migrate(first, to="mcore", output=tmp_path / "graph.yaml", world_size=8)
    api.migrate(tmp_path / "graph.yaml", to="pynative", output=tmp_path / "back.yaml")
    (graph,) = rehearse(tmp_path, "graph.yaml", "--rank", 0)
    before, after = trainer_verdicts(tmp_path, 8, "--no-steps", first, tmp_path / "back.yaml")
    assert (graph["passed"], after.get("error")) == (True, None), graph
    assert [before[key] for key in ("dp", "micro", "layers", "parameters")] == [
        after[key] for key in ("dp", "micro", "layers", "parameters")
    ]
    assert graph["model"]["trainable"] == api.estimate(first, world_size=8).estimate.shape.parameters


@needs_shared
@needs_mindformers
@pytest.mark.slow
@pytest.mark.parametrize("name", [MOVES[0][0], MOVES[3][0]])
def test_mcores_real_trainer_builds_a_migrated_legacy_job(tmp_path, name):
    api.migrate(CONFIGS / name, to="mcore", output=tmp_path / "new.yaml", overrides={"run_mode": "train"})
    (rank,) = rehearse(tmp_path, "new.yaml", "--build-only")
    parameters = api.estimate(CONFIGS / name, ignore=["unknown-class"]).estimate.shape.parameters
    assert (rank["passed"], rank["model"] and rank["model"]["trainable"]) == (True, parameters), rank


def test_diff_sees_through_bases_spellings_and_defaults(tmp_path):
    write_yaml(tmp_path / "base.yaml", small_job("dense", {f"{MODEL}.compute_dtype": "bfloat16"}))
    same = {
        "base_config": "base.yaml",
        "parallel": {"parallel_mode": "SEMI_AUTO_PARALLEL"},
        "micro_batch_interleave_num": 1,
    }
    same |= {
        "model": {"model_config": {"compute_dtype": "bf16", "rope_theta": 10000.0}},
        "optimizer": {"amsgrad": False},
    }
    assert changes(tmp_path / "base.yaml", write_yaml(tmp_path / "same.yaml", same)) == {}


def test_diff_shows_what_follows_and_any_other_key():
    first = small_job("dense", {"runner_config.batch_size": 1})
    found = changes(first, small_job("dense", {"runner_config.batch_size": 2, "my_own.flag": 3, "optimizer.eps": 0.5}))
    assert found.keys() - {"needed_mib"} == {
        "global_batch",
        "micro_batch_size",
        "step_seconds",
        "my_own.flag",
        "optimizer.eps",
    }
    assert (found["global_batch"][1], found["my_own.flag"]) == (2 * found["global_batch"][0], (None, 3))
