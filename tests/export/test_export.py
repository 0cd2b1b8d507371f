"""MindFormers' real trainer saves on the CPU. transformers and peft load the export, and give its next loss."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msctx import api
from msctx.diagnostics import MsctxError
from msctx.huggingface.tensors import rounded
from tests.authoring.test_init_follows_torch import samples_of
from tests.cpu.jobs import trained, write_job
from tests.support import MODEL, msctx, needs_mindformers, output_of, python, side_package

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = needs_mindformers

STEPS = 4
SAVER = {"type": "CheckpointMonitor", "save_checkpoint_steps": 1, "checkpoint_format": "safetensors"}
LLAMA3 = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
JOBS = {
    **{
        f"{family}-{task}": (family, task, {})
        for family in ("qwen2", "qwen3", "qwen3_moe")
        for task in ("finetune", "lora")
    },
    "llama-lora": (
        "llama",
        "lora",
        {f"{MODEL}.pet_config.lora_alpha": 48, f"{MODEL}.pet_config.target_modules": ".*wq|.*w2"},
    ),
    "llama-other-rope": ("llama", "finetune", {f"{MODEL}.theta": 1000.0, f"{MODEL}.scaling_factor": LLAMA3}),
    "llama-pretrain": ("llama", "pretrain", {}),
    "qwen3-pretrain": ("qwen3", "pretrain", {"use_legacy_format": False}),
    "qwen3-unfrozen": ("qwen3", "lora", {f"{MODEL}.pet_config.freeze_exclude": ["*lora*", "*final_layernorm*"]}),
}
WITH_PEFT = """
import sys, torch
from peft import AutoPeftModelForCausalLM
from tests.export.test_export import loss_of_last_step
for folder in sys.argv[1:]:
    print(*loss_of_last_step(AutoPeftModelForCausalLM.from_pretrained(f"{folder}/adapter"), folder))
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {name: tmp_path_factory.mktemp(name) for name in JOBS}
    configs = []
    for name, (family, task, changes) in JOBS.items():
        own = {"lr_schedule.learning_rate": 0.02, "callbacks": [SAVER], "output_dir": str(found[name] / "output")}
        configs.append(write_job(found[name], family=family, task=task, steps=STEPS, changes=own | changes))
    trained(*configs)
    return found


def loss_of_last_step(model, folder):
    """Returns the model's and the trainer's."""
    steps = np.load(f"{folder}/job.yaml.steps.npz")
    tokens, labels = zip(*samples_of(steps, STEPS - 1), strict=True)
    logits = torch.cat([model(each[None]).logits[0] for each in tokens])
    return torch.nn.functional.cross_entropy(logits, torch.cat(labels)).item(), steps["loss"].ravel()[-1]


def export(folder, output, **options):
    return api.export(folder / "job.yaml", output=output, **{"prove": False} | options)


def test_transformers_gives_the_trainers_next_loss(folders):
    for name, folder in folders.items():
        result = export(folder, folder / "model", step=STEPS - 1)
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", output_loading_info=True)
        assert not any(loading.values()), name
        ours, theirs = loss_of_last_step(model, folder)
        assert ours == pytest.approx(theirs, abs=2e-5), name
        assert transformers.AutoTokenizer.from_pretrained(folder / "model").eos_token == "</s>"
        assert model.generation_config.eos_token_id == [2]
        assert ("rope_theta: 500000.0 -> 1000.0" in result.changes) == (name == "llama-other-rope")


def test_peft_gives_the_trainers_next_loss(folders):
    with_lora = [folder for name, folder in folders.items() if name.endswith("lora")]
    for folder in with_lora:
        export(folder, folder / "adapter", step=STEPS - 1, adapter=True)
    path = f"{side_package('peft', 'peft==0.17.1', 'accelerate==1.10.1')}:{Path(__file__).parents[2]}"
    result = python("-c", WITH_PEFT, *with_lora, env={"PYTHONPATH": path})
    assert result.returncode == 0, output_of(result)
    ours, theirs = np.loadtxt(result.stdout.splitlines()).T
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize(("name", "flags"), [("qwen3-lora", ["--adapter"]), ("llama-lora", [])])
def test_the_command_proves_a_folder_in_bfloat16(folders, tmp_path, name, flags):
    words = ("export", folders[name] / "job.yaml", "--output", "out", "--dtype", "bfloat16", "--format", "json")
    result = json.loads(msctx(*words, *flags, cwd=tmp_path).stdout)
    assert (result["output"], result["step"], result["numbers"]["agrees"]) == ("out", STEPS, True), result
    assert os.listdir(tmp_path) == ["out"]


def test_the_proof_refuses_a_folder_with_a_wrong_scale(folders, tmp_path, monkeypatch):
    from msctx.export.weights import Adapter

    change = Adapter.change
    monkeypatch.setattr(Adapter, "change", lambda *args: change(*args) / 2)  # the proof's own process is not patched
    with pytest.raises(MsctxError, match=r"nothing was exported(.|\n)*attention of layer 0"):
        export(folders["qwen3-lora"], tmp_path / "out", prove=True)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3-unfrozen", {"adapter": True}, "has trained more than its adapters"),
        ("qwen3-finetune", {"adapter": True}, "has no LoRA"),
        ("qwen3-finetune", {"step": 9}, "choose with --step from 4, 3, 2, 1"),
        ("qwen3-finetune", {"overrides": {f"{MODEL}.num_hidden_layers": 3}}, "a save of another model"),
        ("qwen3-finetune", {"overrides": {f"{MODEL}.nope_layer_interval": 2}}, "cannot be this job's model"),
        ("qwen3-finetune", {"overrides": {"output_dir": "elsewhere"}}, "there is no save in"),
    ],
)
def test_refusals(folders, tmp_path, name, options, message):
    with pytest.raises(MsctxError, match=message):
        export(folders[name], tmp_path / "out", **options)
    assert os.listdir(tmp_path) == []


def test_a_save_that_was_cut_is_passed_over(folders, tmp_path):
    shutil.copytree(folders["qwen3-finetune"] / "output", tmp_path / "output")
    (last,) = tmp_path.glob("output/checkpoint/rank_0/*_4.safetensors")
    os.truncate(last, 5000)
    messages = []
    options = {"overrides": {"output_dir": str(tmp_path / "output")}, "progress": messages.append}
    assert export(folders["qwen3-finetune"], tmp_path / "out", **options).step == 3
    assert any("step 4 is passed over" in each.text for each in messages)


def test_no_folder_of_the_users_is_replaced_unasked(folders, tmp_path):
    folder = folders["qwen3-finetune"]
    export(folder, tmp_path / "out", step=1)
    with pytest.raises(MsctxError, match="replace it with --force"):
        export(folder, tmp_path / "out")
    export(folder, tmp_path / "out", force=True, dtype="float16")
    assert (os.listdir(tmp_path), json.loads((tmp_path / "out/config.json").read_text())["torch_dtype"]) == (
        ["out"],
        "float16",
    )
    for output in (folder / "qwen3", folder, folder / "output/checkpoint/rank_0", folder / "output/checkpoint/new"):
        with pytest.raises(MsctxError, match="this command reads what is in"):
            export(folder, output, force=True)
    with pytest.raises(MsctxError, match="is no model's folder"):
        export(folder, tmp_path, force=True)


def test_a_base_model_gets_the_template_that_its_data_was_prepared_with(folders, tmp_path):
    export(folders["qwen3-finetune"], tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "a"}], add_generation_prompt=True, tokenize=False
    )
    assert prompt == "### User:\na\n\n### Assistant:\n"


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_rounding_to_bfloat16_is_torchs(numbers):
    ties = np.array([0x3F808000, 0x3F818000], np.uint32).view(np.float32)
    values = np.array([*numbers, *ties], np.float32)
    assert rounded(values, "BF16").tobytes() == torch.tensor(values).bfloat16().view(torch.int16).numpy().tobytes()
