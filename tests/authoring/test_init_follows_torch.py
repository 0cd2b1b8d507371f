"""Eight steps of MindFormers' real trainer, on the jobs that `init` writes, against torch and transformers."""

import re

import numpy as np
import pytest

from tests.cpu.jobs import trained, write_job
from tests.support import needs_mindformers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = needs_mindformers
CASES = [(family, task) for family in ("llama", "qwen2", "qwen3", "qwen3_moe") for task in ("finetune", "lora")]
STEPS = 8
LORA_SCALE = 32 / 16
# The projections that each adapted layer of MindFormers holds. Those of one layer share their first matrix.
ADAPTED = {"linear_qkv": "qkv", "linear_proj": "o", "wq": "q", "wk": "k", "wv": "v", "wo": "o"}


def adapters_of(model, steps):
    """By the name of each adapted weight: the trainer's first matrix as it started, and a second one of zeros."""
    adapters = {}
    for name in steps:
        if found := re.search(r"layers\.(\d+)\.\w+\.(\w+)\.(lora_A|mindpet_delta_lora_a)", name):
            first = torch.tensor(steps[name], requires_grad=True)
            for letter in ADAPTED[found[2]]:
                weight = f"model.layers.{found[1]}.self_attn.{letter}_proj.weight"
                rows = model.get_parameter(weight).shape[0]
                adapters[weight] = first, torch.zeros(rows, len(first), requires_grad=True)
    return adapters


def samples_of(steps, step):
    """A packed row is taken apart, so that torch sees each sample alone."""
    for row, (tokens, labels) in enumerate(zip(steps["input_ids"][step], steps["labels"][step], strict=True)):
        ends = np.flatnonzero(steps["position_ids"][step][row] == 0)
        for sample in zip(np.split(tokens, ends), np.split(labels, ends), strict=True):
            if (sample[1] != -100).any():
                yield [torch.tensor(each).long() for each in sample]


def torch_losses(folder, steps):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    adapters = adapters_of(model, steps)
    weights = list(dict.fromkeys(each for pair in adapters.values() for each in pair)) or list(model.parameters())
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.0)
    for step, rate in enumerate(steps["rate"]):
        merged = {name: model.get_parameter(name) + LORA_SCALE * b @ a for name, (a, b) in adapters.items()}
        tokens, labels = zip(*samples_of(steps, step), strict=True)
        logits = [torch.func.functional_call(model, merged, each[None]).logits[0] for each in tokens]
        loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(labels))
        yield loss.item()
        for weight in weights:  # an expert that gets no token still moves with its moments
            weight.grad = torch.zeros_like(weight)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.param_groups[0]["lr"] = rate.item()
        optimizer.step()


def test_the_losses_are_torchs(tmp_path_factory):
    configs = []
    for family, task in CASES:
        folder = tmp_path_factory.mktemp(f"{family}-{task}")
        changes = {"lr_schedule.learning_rate": 0.01}
        configs.append(write_job(folder, family=family, task=task, steps=STEPS, changes=changes))
    for case, config, steps in zip(CASES, configs, trained(*configs), strict=True):
        folder = config.parent / case[0]
        losses = steps["loss"].ravel()
        assert len(losses) == STEPS
        assert losses[-1] < losses[0] - 0.05, case
        np.testing.assert_allclose(losses, list(torch_losses(folder, steps)), atol=2e-4, err_msg=str(case))
