"""`prepare` on 200,000 conversations beside `datasets.map` of `apply_chat_template`, and on ten times as many."""

import json
import tempfile
from pathlib import Path

from benchmarks.speed import MSCTX, PYTHON, compare, measure
from msctx.job.prepared import prepared_data
from tests.authoring.folders import smollm2
from tests.huggingface.chats import many_chats, real_template

CONVERSATIONS = 200_000
PEER = """
import sys
from datasets import load_dataset
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
records = load_dataset("json", data_files=sys.argv[2], split="train", cache_dir=sys.argv[3])
records.map(lambda record: {"input_ids": tokenizer.apply_chat_template(record["messages"])}, remove_columns="messages")
"""


def write_chats(path, count):
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in many_chats(count, most_words=40))
    return path


def with_template(folder, name):
    """SmolLM2's tokenizer has the special tokens of Qwen's templates too."""
    model = folder / name
    model.mkdir()
    for file in smollm2().glob("*.json"):
        (model / file.name).symlink_to(file)
    (model / "chat_template.jinja").write_text(real_template(name))
    return model


def prepared(model, data):
    output = data.with_suffix(".parquet")
    cost = measure(*MSCTX, "prepare", model, data, "--output", output, "--force")
    record = prepared_data(output)
    padding = 1 - record.tokens / (record.rows * record.length)
    print(f"{record.samples:,} samples, {record.tokens:,} tokens, {padding:.2%} padding")
    return cost


def speed():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = write_chats(folder / "chats.jsonl", CONVERSATIONS)
        for name in ("qwen3", "smollm2"):
            model = with_template(folder, name)
            print(f"with the template of {name}")
            ours = prepared(model, data)
            compare(ours, measure(*PYTHON, "-c", PEER, model, data, folder / f"cache-{name}"), "datasets.map")
        compare(prepared(model, write_chats(data, 10 * CONVERSATIONS)), ours, "a tenth of the data")
