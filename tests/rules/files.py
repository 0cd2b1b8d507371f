"""Small files in the formats that a job reads."""

import json
import struct
from array import array

from msctx.job.prepared import PreparedData
from msctx.system.headers import TensorHeader


def write_safetensors(path, shapes, dtype="BF16"):
    """The data is a hole in the file, so that any size costs nothing."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + TensorHeader(dtype, shape).size
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return path


def write_example_files(folder):
    """What the rules' examples name."""
    for name in ("empty_folder", "its_strategy"):
        (folder / name).mkdir()
    write_corpus(folder / "corpus")
    (folder / "notes.txt").write_text("no records\n")
    write_safetensors(folder / "wider_model/model.safetensors", {"model.embed_tokens.weight": (1024, 768)})
    write_safetensors(folder / "same_model/model.safetensors", {"model.embed_tokens.weight": (1024, 512)})
    stored = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    newer = {"rope_parameters": {"rope_theta": 1000000, "rope_type": "default"}}
    for name, keys in (
        ("saved_by_transformers_5", newer),
        ("with_sliding_window", {"use_sliding_window": True}),
        ("with_tokenizer", {}),
    ):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(stored | keys))
        (folder / name / "tokenizer.json").write_text("{}")
    write_safetensors(folder / "ends_with_2/model.safetensors", {"model.embed_tokens.weight": (1024, 512)})
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 16, "eos_token_id": 2, "rms_norm_eps": 1e-5}
    (folder / "ends_with_2/config.json").write_text(json.dumps(stored | sizes))
    write_chat_model(folder / "chat_model", stored)
    write_prepared_rows(folder / "rows_of_256.parquet")
    for rank in range(16):
        (folder / f"saved_by_16_ranks/rank_{rank}").mkdir(parents=True)
        (folder / f"saved_by_16_ranks/rank_{rank}/saved.ckpt").touch()
    return folder


def write_corpus(prefix, documents=64, tokens=600):
    """In Megatron's format, with 32-bit tokens."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    numbers = (3 + n % 1000 for n in range(documents * tokens))
    prefix.with_suffix(".bin").write_bytes(array("i", numbers).tobytes())
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, documents, documents + 1)
    starts = array("q", range(0, 4 * tokens * documents, 4 * tokens))
    parts = array("i", [tokens] * documents), starts, array("q", range(documents + 1))
    prefix.with_suffix(".idx").write_bytes(header + b"".join(part.tobytes() for part in parts))
    return prefix


def write_chat_model(folder, stored):
    """Its answers end in token 5."""
    folder.mkdir()
    added = [{"id": 5, "content": "<|im_end|>", "special": True}]
    added[0] |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {word: number for number, word in enumerate(["<unk>", "a", "b", "c", "d", "<|im_end|>"])}
    words = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}
    tokenizer = {"version": "1.0", "added_tokens": added, "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(stored | {"eos_token_id": 5}))
    return folder


def write_prepared_rows(path):
    """Only the footer, which is all that `check` reads."""
    record = PreparedData(256, True, 64, 640, 16000, 12, 640, (5,), None, False, None).to_json().encode()
    path.write_bytes(b"PAR1" + record + len(record).to_bytes(4, "little") + b"PAR1")
