"""Models with real chat templates, and conversations for them."""

import json
from functools import cache

from tests.support import side_package

SPECIAL_TOKENS = {
    "qwen": ["<|im_end|>", "<|endoftext|>", "<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"],
    "llama": ["<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>"],
    "smollm": ["<|im_end|>", "<|endoftext|>", "<|im_start|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>", "<\uff5cbegin\u2581of\u2581sentence\uff5c>"],
}
PLAIN_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "How many cards has a host?"},
    {"role": "assistant", "content": "Eight cards."},
    {"role": "user", "content": "模型在哪里?"},
    {"role": "assistant", "content": "在磁盘上, café."},
]
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": {"properties": {"of": {"type": "string"}}}}}]
CALL = {"type": "function", "function": {"name": "count", "arguments": {"of": "cards"}}}
WITH_TOOLS = [
    {"role": "user", "content": "How many cards?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "8"},
    {"role": "assistant", "content": "There are eight."},
    {"role": "user", "content": "Thanks."},
    {"role": "assistant", "content": "Gladly."},
]


@cache
def real_template(name):
    """TRL's wheel holds the templates of published models, and beside most one that marks the assistant's turns."""
    return (side_package("trl", "trl==1.20.0") / f"trl/chat_templates/{name}.jinja").read_text()


def add_tokenizer(folder, template=PLAIN_CHATML, kind="smollm"):
    """A byte-level BPE with merges, so that tokens can straddle the start of an answer."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = SPECIAL_TOKENS[kind]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([f"{turn['role']}\n\n{turn['content']}" for turn in CHAT + WITH_TOOLS], trainer)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special[0], "bos_token": special[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    config = folder / "config.json"
    stored = json.loads(config.read_text()) if config.exists() else {"model_type": "llama", "vocab_size": 320}
    config.write_text(json.dumps(stored | {"eos_token_id": 0, "bos_token_id": 1}))
    return folder


def write_records(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def many_chats(count, most_words=20):
    from random import Random

    draw = Random(0)
    words = "the a card rank host step loss small large runs saves loads 模型 训练".split()  # noqa: SIM905
    for _ in range(count):
        roles = ["user", "assistant"] * draw.choice((1, 1, 2, 3))
        texts = (" ".join(draw.choices(words, k=draw.randrange(2, most_words))) for _ in roles)
        yield {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]}


def samples_in(path):
    """Returns the tokens and the labels of each sample."""
    import pyarrow.parquet

    samples = []
    for row in pyarrow.parquet.read_table(path).to_pylist():
        ends = row["actual_seq_len"]
        assert set(row["labels"][ends[-1] :]) <= {-100}
        samples += [(row["input_ids"][a:b], row["labels"][a:b]) for a, b in zip([0, *ends], ends, strict=False)]
    return samples
