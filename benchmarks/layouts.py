"""`python -m benchmarks.layouts SEED`: the estimate against the dry run, on random jobs."""

import argparse
import json
import random
import tempfile
from itertools import count

import msctx
from msctx.rules.topics import examples as keys
from tests.support import MODEL, REFERENCES, rehearse

KINDS = (
    *[("dense", "full")] * 3,
    *[("legacy", "full"), ("moe", "full"), ("latent", "full")] * 2,
    *[("dense", "lora"), ("legacy", "lora")] * 2,
    ("latent", "muon"),
    ("dense", "optimizer swap"),
)
TARGETS = {
    "dense": (".*linear_qkv", ".*linear_qkv|.*linear_proj", ".*linear_qkv|.*linear_proj|.*linear_fc1|.*linear_fc2"),
    "legacy": (".*wq|.*wv", ".*wq|.*wk|.*wv|.*wo", ".*wq|.*wk|.*wv|.*wo|.*w1|.*w2|.*w3"),
}


def settings_of(base, task, layers, pick):
    mp = pick([1, 1, 2, 4])
    pp = pick([1, 1, 2])
    dp = pick([8, 16]) // (mp * pp)
    is_legacy = base == "legacy"
    settings = {keys.DP: dp, keys.MP: mp, keys.PP: pp, keys.BATCH_SIZE: pick([1, 1, 2])}
    settings[keys.MICRO_BATCHES if pp > 1 else keys.ACCUMULATION] = pick([2, 4]) if pp > 1 else pick([1, 1, 2])
    settings[keys.SEQUENCE_PARALLEL] = mp > 1 and (base in ("moe", "latent") or pick([True, False]))
    settings[keys.RECOMPUTE] = pick([False, False, True])
    settings[keys.SHARD_OPTIMIZER] = dp > 1 and pick([True, True, False])
    settings[keys.EP] = pick([1, 2, 4]) if base in ("moe", "latent") else 1
    model = {
        "num_layers" if is_legacy else "num_hidden_layers": layers,
        "hidden_size": pick([1024, 2048]),
        "seq_length": pick([1024, 2048, 4096]),
        "vocab_size": pick([16384, 32768, 65536]),
    }
    model["param_init_type" if is_legacy else "params_dtype"] = pick(["float32", "float32", "bfloat16"])
    if task == "lora":
        lora = {"pet_type": "lora", "lora_rank": pick([8, 64]), "lora_alpha": 16, "lora_dropout": pick([0.0, 0.05])}
        frozen = {} if is_legacy else {"freeze_include": ["*"], "freeze_exclude": ["*lora*"]}
        model["pet_config"] = lora | frozen | {"target_modules": pick(TARGETS[base])}
    if task == "muon":
        settings |= {"optimizer.type": "Muon", keys.SHARD_OPTIMIZER: False}
    if task == "optimizer swap":
        settings["optimizer.swap"] = True
    return settings | {f"{MODEL}.{name}": value for name, value in model.items()}


def case(seed, number):
    """Each tenth is as deep as a real model. A job in which `check` finds an error is drawn again."""
    chance = random.Random(f"{seed}-{number}")
    (base, task) = KINDS[number % len(KINDS)]
    while True:
        layers = 28 if number % 10 == 0 else chance.choice([2, 4, 6])
        settings = settings_of(base, task, layers, chance.choice)
        if msctx.check(REFERENCES / f"{base}.yaml", overrides=settings).ok:
            last = settings[keys.DP] * settings[keys.MP] * settings[keys.PP] - 1
            name = f"seed-{seed}-{number}-{base}-{task.replace(' ', '-')}"
            return {"name": name, "base": base, "set_aside": True, "set": settings, "rank": chance.choice([0, last])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed")
    parser.add_argument("--cases", type=int, default=30)
    options = parser.parse_args()
    measured = 0
    for number in count():
        row = case(options.seed, number)
        flags = [word for key, value in row["set"].items() for word in ("--set", f"{key}={json.dumps(value)}")]
        with tempfile.TemporaryDirectory() as folder:
            (result,) = rehearse(folder, REFERENCES / f"{row['base']}.yaml", "--memory", "--rank", row["rank"], *flags)
        if result["peak_mib"]:
            print(json.dumps(row | {name: result[name] for name in ("peak_mib", "reserved_mib")}), flush=True)
            measured += 1
        else:
            print(f"# {row['name']} does not compile: {result['error']!r:.200}", flush=True)
        if measured == options.cases:
            break
