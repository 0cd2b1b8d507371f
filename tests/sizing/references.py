"""The measured peaks and the published runs, as jobs."""

import csv
import json
import re
from contextlib import suppress

import yaml

from msctx import load_config
from msctx.config import read_config
from msctx.dialects import make_job
from msctx.rules.topics.examples import CP, DP, EP, MP, PP
from msctx.sizing.errors import NotUnderstood
from msctx.sizing.estimate import estimate
from msctx.sizing.memory import MIB
from tests.support import MODEL, REFERENCES, SHARED

PEAKS = REFERENCES / "peaks.jsonl"


def measured_peaks():
    return [json.loads(line) for line in PEAKS.read_text().splitlines()]


def estimated_peak(job, rank):
    return estimate(job).memories[job.mesh.index("pp", rank)].peak / MIB


def error_of(row):
    job = make_job(load_config(REFERENCES / f"{row['base']}.yaml", row["set"]))
    return estimated_peak(job, row["rank"]) / row["peak_mib"] - 1


_COLUMNS = {
    **dict(zip(("dp", "tp", "cp", "pp", "ep"), (DP, MP, CP, PP, EP), strict=True)),
    "micro_batch": "runner_config.batch_size",
    "grad_accum": "runner_config.gradient_accumulation_steps",
    "micro_batch_num": "parallel_config.micro_batch_num",
    "micro_batch_interleave": "micro_batch_interleave_num",
    "sequence_parallel": "parallel_config.use_seq_parallel",
    "vocab_emb_dp": "parallel_config.vocab_emb_dp",
    "parallel_optimizer": "parallel.enable_parallel_optimizer",
    "optimizer_shard_size": "parallel.parallel_optimizer_config.optimizer_weight_shard_size",
    "grad_shard": "parallel.parallel_optimizer_config.gradient_accumulation_shard",
    "max_device_memory": "context.max_device_memory",
    **{name: f"recompute_config.{name}" for name in ("recompute", "select_recompute", "select_comm_recompute")},
    **{name: f"{MODEL}.{name}" for name in ("multiple_of", "ffn_dim_multiplier", "offset", "compute_dtype")},
    **{
        column: f"{MODEL}.{name}"
        for column, name in {
            "model_type": "type",
            "layers": "num_layers",
            "hidden": "hidden_size",
            "heads": "num_heads",
            "ffn_hidden": "intermediate_size",
            "kv_heads": "n_kv_heads",
            "vocab": "vocab_size",
            "seq_len": "seq_length",
            "vpp": "pp_interleave_num",
            "flash_attn": "use_flash_attention",
            "param_dtype": "param_init_type",
            "experts": "expert_num",
            "topk": "num_experts_chosen",
        }.items()
    },
}


def published_runs():
    """Each usable row of the shared table, with the job that its columns describe."""
    with (SHARED / "published/mindformers-throughput.csv").open() as table:
        for row in csv.DictReader(table):
            usable = (row["repeat_of_earlier_row"], row["seq_matches_doc"], row["status"]) == ("False", "True", "ok")
            if usable and "finetune_qwen2_72b_32k" not in row["yaml"]:
                values = {key: yaml.safe_load(row[column]) for column, key in _COLUMNS.items() if row[column]}
                values |= {"use_parallel": True, "parallel.parallel_mode": 1, "parallel.full_batch": True}
                values["moe_config.routing_policy"] = "TopkRouterV2"
                values["msctx.cluster.device"] = "A3" if "A3" in row["device"] else "910B2"
                if row["vpp"] not in ("", "1"):
                    values["parallel.pipeline_config"] = {"pipeline_interleave": True, "pipeline_scheduler": "1f1b"}
                yield row, make_job(load_config({}, values))


def real_runs():
    """Each run's family, server, job and step time: published, or from ../shared/notes/real-runs.md."""
    for row, job in published_runs():
        with suppress(NotUnderstood):
            tokens = job.global_batch * estimate(job).shape.sequence / job.world_size
            yield (
                re.search(r"(codellama|[a-z]+)[^/]*/", row["yaml"].partition("/")[2])[1],
                row["device"],
                job,
                tokens / float(row["tokens_per_s_per_device"]),
            )
    mcore = SHARED / "runs/ci/mcore-deepseek3.yaml"
    experts = {f"{MODEL}.{key}": value for key, value in yaml.safe_load(mcore.read_text())["moe_config"].items()}
    for family, path, seconds, changes in (
        ("llama", "runs/llama3-lora-batch32/config.yaml", 1.41, {"msctx.cluster.device": "910B4"}),
        ("small mcore", mcore, 0.465, experts),  # its release read them from `moe_config`
        ("small legacy", "runs/ci/legacy-deepseek3.yaml", 0.170, {}),
        ("qwen", "faults/configs/lora-one-card.yaml", 0.577, {}),
    ):
        yield family, "", make_job(read_config(SHARED / path, changes)), seconds
