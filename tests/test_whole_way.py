"""The MindFormers tutorial on real weights, with the CPU for the cluster: from a chat file to a model that answers."""

import json
import signal

import pytest

from tests.authoring.folders import smollm2
from tests.cpu.jobs import move_to_the_cpu
from tests.run.resume.test_real_trainer import launch, stopped_after_a_step
from tests.support import ROOT, msctx, needs_mindformers, output_of, rehearse

transformers = pytest.importorskip("transformers")

pytestmark = [needs_mindformers, pytest.mark.slow]

CHATS = ROOT / "examples/tutorial/chats.jsonl"


def reply(folder, question):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(prompt, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(tokens[0, prompt.shape[1] :])


def test_a_model_learns_an_answer_and_stops(tmp_path):
    options = ("--task", "lora", "--world-size", 1, "--seq-length", 128, "--global-batch", 2, "--epochs", 4)
    written = msctx("init", smollm2(), *options, "--data", CHATS, "--output", "job.yaml", cwd=tmp_path)
    assert written.returncode == 0, output_of(written)
    (rank,) = rehearse(tmp_path, "job.yaml", "--build-only")
    assert (rank["passed"], rank["numbers"]["agrees"], rank["data"]["learns_to_stop"]) == (True, True, True), rank

    move_to_the_cpu(tmp_path / "job.yaml", changes={"lr_schedule.learning_rate": 0.003})
    command = ("job.yaml", "--resume", "--grace", 100)
    stopped_after_a_step(tmp_path, signal.SIGTERM, *command)
    resumed = launch(tmp_path, *command)
    assert (resumed.returncode, "resuming from step" in resumed.stderr) == (0, True), output_of(resumed)

    exported = msctx("export", "job.yaml", "--output", "tuned", "--format", "json", cwd=tmp_path)
    assert json.loads(exported.stdout)["numbers"]["agrees"], output_of(exported)
    question, answer = json.loads(CHATS.read_text().splitlines()[0])["messages"]
    assert reply(tmp_path / "tuned", question) == answer["content"] + "<|im_end|>"
    assert answer["content"] not in reply(smollm2(), question)
