"""How far right and wrong jobs are from the tolerance of a rehearsal's numbers, and what the numbers cost."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.speed import PYTHON, compare, measure
from msctx import api
from msctx.config import read_config
from msctx.config.tree import nested
from msctx.rehearsal.numbers.comparison import TOLERANCE
from msctx.rehearsal.numbers.request import Request
from tests.authoring.folders import QWEN3_32B, smollm2, write_folder, write_random_weights
from tests.cpu.jobs import numbers_of, write_model
from tests.support import MODEL, write_yaml

QWEN3_8B = QWEN3_32B | {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
QWEN3_30B = QWEN3_8B | {"hidden_size": 2048, "num_key_value_heads": 4, "moe_intermediate_size": 768}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8}


def models(parent):
    """The wide ones have one layer of random bfloat16 weights, and holes for the others."""
    yield "tiny Qwen3", write_model(parent)
    yield "SmolLM2-135M-Instruct", smollm2()
    for name, family, sizes in (
        ("Qwen3-30B-A3B", "qwen3_moe", QWEN3_30B),
        ("Llama-3-8B", "llama", QWEN3_8B),
        ("Qwen3-32B", "qwen3", QWEN3_32B),
    ):
        (parent / name).mkdir()
        yield f"{name}'s shapes", write_random_weights(write_folder(parent / name, family, **sizes), layers=1)


def job_for(model, folder, changes=()):
    api.init(model, task="lora", world_size=64, output=folder / "job.yaml", force=True)
    return write_yaml(folder / "job.yaml", nested(dict(changes), onto=read_config(folder / "job.yaml").to_dict()))


def margins():
    print(f"the largest difference, as a share of the largest logit; the tolerance is {TOLERANCE}")
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in models(Path(scratch)):
            stored = json.loads((model / "config.json").read_text())
            theta = "rope_theta" if stored["model_type"].startswith("qwen3") else "theta"
            cases = {
                "right": {},
                "ten times rms_norm_eps": {f"{MODEL}.rms_norm_eps": 10 * stored["rms_norm_eps"]},
                "twice rope_theta": {f"{MODEL}.{theta}": 2 * stored["rope_theta"]},
            }
            shares = []
            for case, changes in cases.items():
                (found,) = numbers_of((job_for(model, Path(scratch), changes), model))
                shares.append(
                    f"{case} {found['numbers']['largest_difference'] / found['numbers']['largest_logit']:.1e}"
                )
            print(f"{name}: {', '.join(shares)}", flush=True)


def cost():
    peer = measure(*PYTHON, "-c", "import mindformers", runs=3)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, model in models(folder):
            request = Request(str(job_for(model, folder)), 64, str(model), [], str(folder / "answer.json"))
            (folder / "request.json").write_text(json.dumps(asdict(request)))
            ours = measure(*PYTHON, "-m", "msctx.rehearsal.numbers.child", folder / "request.json", env={"MS_JIT": "0"})
            assert json.loads((folder / "answer.json").read_text())["numbers"]["agrees"]
            print(name)
            compare(ours, peer, "import mindformers")
