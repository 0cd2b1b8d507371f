"""Small files in the formats that a job reads."""

import json
import math
import struct
from array import array


def write_safetensors(path, shapes, dtype="BF16"):
    """The data is a hole in the file, so that any size costs nothing."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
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
