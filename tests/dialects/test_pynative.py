"""PyNative files are sized, written, rehearsed and launched."""

import json
import os

import pytest

from msctx import api, check, load_config
from msctx.config.tree import nested
from msctx.sizing.errors import NotUnderstood
from tests.authoring.folders import QWEN3_32B, write_folder
from tests.cpu.jobs import ON_THE_CPU, TINY, write_job
from tests.dialects.pynative_oracles import changed, loader_verdicts, release, trainer_verdicts
from tests.rehearsal.test_evidence import write_sparse_weights
from tests.support import SHARED, msctx, needs_mindformers, needs_shared, output_of, small_job, write_yaml

slow = pytest.mark.slow
# What matters of the real one: it is made from a file's name, and joins the cluster through this function.
A_TRAINER = """
from mindspore import set_device
from mindspore.communication import init as init_process_group

class Trainer:
    def __init__(self, config):
        set_device("CPU")
        init_process_group()
"""
RUNS_IT = """
import os, sys
from mindformers.pynative.trainer.trainer import Trainer
Trainer(config=sys.argv[1].format(os.environ["RANK_ID"]))
open(f"cpus_{os.environ['RANK_ID']}", "w").write(str(os.sched_getaffinity(0)))
"""


def stages(*changes, ranks=8):
    return api.estimate(small_job("pynative", *changes), world_size=ranks).stages


def test_a_16_bit_weight_takes_18_bytes_which_fsdp_shares_out():
    sizes = {"model.hidden_size": 4096, "model.intermediate_size": 16384}
    (whole,), (shared,) = stages(sizes, {"parallelism.data_parallel_shard": 1}), stages(sizes)
    parameters = api.estimate(small_job("pynative", sizes)).estimate.shape.parameters
    assert whole["static_mib"] == pytest.approx(18 * parameters / 2**20, rel=0.01)
    assert shared["static_mib"] == pytest.approx(whole["static_mib"] / 8, rel=0.01)


def test_ranges_decide_the_stages_and_what_is_recomputed():
    model = {
        "model.model_type": "deepseek_v3",
        "model.architectures": "DeepseekV3ForCausalLM",
        "model.num_hidden_layers": 4,
    }
    model |= {
        "model.moe_grouped_gemm": True,
        "model.n_routed_experts": 8,
        "model.num_experts_per_tok": 2,
        "model.n_group": 1,
        "model.topk_group": 1,
    }
    layout = {"parallelism.pipeline_parallel": 2, "parallelism.pipeline_parallel_layers_per_stage": ["0", "1-3"]}
    again = {"recompute": {"mode": "full", "full_recompute_layer": ["2-3"]}}
    kept, recomputed = stages(model, layout), stages(model, layout, again)
    assert [(each["layers"], each["recomputed"]) for each in recomputed] == [(1, 0), (3, 2)]
    assert recomputed[1]["activations_mib"] < kept[1]["activations_mib"]


@needs_shared
def test_deepseek_v4_is_refused_by_name():
    with pytest.raises(NotUnderstood, match="deepseek_v4"):
        api.estimate(SHARED / "mindformers-configs/2.1.0/configs/deepseek4/pretrain_deepseek4_flash.yaml")


@needs_shared
@needs_mindformers
@slow
def test_the_peak_of_one_rank_is_the_dry_runs(tmp_path):
    """None of these sizes was among those that the terms were read from."""
    draws = [
        ("clean", 1024, 3, 8192, 3072, 1024),
        ("clean", 512, 6, 16384, 1024, 4096),
        ("clean-moe", 768, 5, 4096, 2048, 1024),
    ]
    files = []
    for name, hidden, layers, vocab, ffn, length in draws:
        sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": vocab, "intermediate_size": ffn}
        sizes |= {"seq_length": length, "max_position_embeddings": length, "params_dtype": "bfloat16"}
        values = {f"model.{key}": size for key, size in sizes.items()} | {
            "parallelism": {},
            "training.global_batch_size": 2,
        }
        values["train_dataset.dataloader.config.seq_length"] = length
        files.append(write_yaml(tmp_path / f"{hidden}.yaml", changed(name, values)))
    peaks = [each["peak"] for each in trainer_verdicts(tmp_path, 1, *files)]
    assert [api.estimate(file, world_size=1).estimate.memories[0].peak for file in files] == pytest.approx(
        peaks, rel=0.08
    )


def test_init_writes_a_pynative_file_unless_asked_for_graph_mode(tmp_path):
    model, job = write_folder(tmp_path, "qwen3", **QWEN3_32B, max_position_embeddings=4096), tmp_path / "job.yaml"
    options = {"task": "pretrain", "world_size": 16, "output": job, "mindformers": "2.1", "force": True}
    started = api.init(model, global_batch=32, **options)
    sized = api.estimate(job, world_size=16)
    assert (loader_verdicts([job]), sized.estimate.verdict, sized.job.global_batch) == (["loads"], "fits", 32)
    assert sized.estimate.needed_mib == started.best.estimate.needed_mib
    api.search(job, world_size=64, global_batch=128, write=tmp_path / "best.yaml")
    assert (loader_verdicts([tmp_path / "best.yaml"]), check(tmp_path / "best.yaml", world_size=64).ok) == (
        ["loads"],
        True,
    )
    api.init(model, graph_mode=True, **options)
    assert api.estimate(job).job.is_mcore


@pytest.mark.parametrize("task", ["finetune", "lora"])
def test_a_task_that_loads_the_folders_weights_gets_graph_mode(tmp_path, task):
    model, job, messages = write_folder(tmp_path, "qwen3"), tmp_path / "job.yaml", []
    api.init(model, task=task, world_size=1, output=job, mindformers="2.1", progress=messages.append)
    assert api.estimate(job).job.is_mcore
    assert any("graph mode" in each.text for each in messages if each.kind == "note")


@needs_shared
@needs_mindformers
@slow
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_the_real_trainer_takes_what_init_writes_but_not_hugging_faces_weights(tmp_path, family):
    model = write_folder(tmp_path, family, **({} if family == "qwen3" else {"num_nextn_predict_layers": 0}))
    job, sizes = tmp_path / "job.yaml", {"world_size": 1, "global_batch": 2, "seq_length": 256}
    api.init(model, task="pretrain", output=job, mindformers="2.1", data=tmp_path / "data/corpus", **sizes)
    short = nested({"training.steps": 2, "checkpoint.enable_save": False}, onto=load_config(job).to_dict())
    write_sparse_weights(model, 1)
    loading = nested({"checkpoint.load_path": str(model), "checkpoint.no_load_optim": True}, onto=short)
    files = write_yaml(job, short), write_yaml(tmp_path / "loads.yaml", loading)
    runs, loads = trainer_verdicts(tmp_path, 1, *files)
    assert (runs.get("error"), runs.get("steps"), "'template'" in loads["error"]) == (None, 2, True)
    assert [[each.code for each in check(file, world_size=1).errors] for file in files] == [[], ["pynative-weights"]]


@needs_mindformers
def test_without_hyper_parallel_a_rehearsal_runs_the_loader_and_says_so(tmp_path):
    job, env = write_yaml(tmp_path / "job.yaml", small_job("pynative")), {"PYTHONPATH": str(release())}
    words = ("rehearse", job, "--format", "json", "--output", tmp_path / "logs")
    result = json.loads(msctx(*words, env=env).stdout)
    assert (result["ranks"][0]["passed"], result["unproven"]) == (True, ["model", "layout", "dataset", "step"])
    (rank,) = json.loads(msctx(*words, "--no-check", "--set", "training.max_nrom=1", env=env).stdout)["ranks"]
    assert (rank["passed"], "max_nrom" in rank["error"]) == (False, True)


def with_hyper_parallel(folder, ranks):
    """The start of the shared tool is its stand-in, which here becomes a package. Returns the variables for it."""
    tool = (SHARED / "tools/pynative_dry_run.py").read_text()
    stand_in = tool[: tool.index("from mindformers.")].replace(
        "world_size, rank, *paths = sys.argv[1:]", f"world_size, rank = '{ranks}', '0'"
    )
    ending = """
import mindformers.checkpoint.checkpoint as loading
loading.DeviceCtx = ms.DeviceCtx  # it was imported before the tool replaced it
"""
    reimport = "del sys.modules['hyper_parallel']\nimport hyper_parallel\n"
    (folder / "hyper_parallel.py").write_text(f"{stand_in}\n{reimport}{ending}")
    trainer_verdicts(folder, ranks)
    return {"PYTHONPATH": os.pathsep.join([str(release()), str(folder)])}


@needs_shared
@needs_mindformers
@slow
def test_a_rehearsal_counts_the_weights_that_its_trainer_loads(tmp_path):
    env = with_hyper_parallel(tmp_path, 1)
    graph_job = write_job(tmp_path, "graph.yaml", steps=1, changes={"use_legacy_format": False})
    assert msctx("launch", graph_job, env=ON_THE_CPU, cwd=tmp_path).returncode == 0
    (save,) = tmp_path.rglob("iteration_*1")
    sizes = {f"model.{name}": size for name, size in TINY.items()} | {"model.tie_word_embeddings": True}
    loading = {"checkpoint.load_path": str(save), "checkpoint.no_load_optim": True, "model.num_hidden_layers": 2}
    loading["train_dataset.dataloader.config.data_path"] = ["1", "data/corpus"]
    job = write_yaml(tmp_path / "job.yaml", small_job("pynative", sizes, loading))
    words = ("rehearse", job, "--build-only", "--no-check", "--world-size", 1, "--format", "json", "--output", "logs")
    (rank,) = json.loads(msctx(*words, env=env, cwd=tmp_path).stdout)["ranks"]
    assert (rank["passed"], rank["weights"]["loaded"], rank["weights"]["missing"]) == (True, 18, []), rank
    (rank,) = json.loads(msctx(*words, "--set", "model.num_hidden_layers=3", env=env, cwd=tmp_path).stdout)["ranks"]
    assert (rank["passed"], rank["code"], len(rank["weights"]["missing"])) == (False, "weights-not-loaded", 8), rank


@needs_shared
@needs_mindformers
@slow
def test_with_hyper_parallel_a_rehearsal_runs_the_trainer(tmp_path):
    env = with_hyper_parallel(tmp_path, 8)
    for values, passed in (({}, True), ({"optimizer.type": "Adam"}, False)):
        job = write_yaml(tmp_path / "job.yaml", changed("clean", values))
        words = ("--world-size", 8, "--no-check", "--format", "json", "--output", "logs")
        result = json.loads(msctx("rehearse", job, *words, env=env, cwd=tmp_path).stdout)
        assert (result["ranks"][0]["passed"], result["unproven"]) == (passed, []), result
    assert "Adam" in result["ranks"][0]["error"]


@slow
@pytest.mark.parametrize("other_norm", [1.0, 2.0])
def test_its_ranks_are_bound_and_compare_their_configs(tmp_path, other_norm):
    (tmp_path / "mindformers/pynative/trainer").mkdir(parents=True)
    (tmp_path / "mindformers/__init__.py").touch()
    (tmp_path / "mindformers/pynative/trainer/trainer.py").write_text(A_TRAINER)
    (tmp_path / "train.py").write_text(RUNS_IT)
    for rank, norm in enumerate((1.0, other_norm)):
        write_yaml(
            tmp_path / f"{rank}.yaml", small_job("pynative", {"training.max_norm": norm, "msctx.bind_cpus": "on"})
        )
    result = msctx("launch", "--workers", 2, "--", "train.py", "{}.yaml", cwd=tmp_path)
    if other_norm == 1:
        assert (tmp_path / "cpus_0").read_text() != (tmp_path / "cpus_1").read_text(), output_of(result)
    else:
        assert "training.max_norm: 1.0 on rank 0; 2.0 on rank 1" in result.stderr
