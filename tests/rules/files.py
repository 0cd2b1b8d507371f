"""Small files in the formats that a job reads."""

import json
import math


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
    (folder / "notes.txt").write_text("no records\n")
    write_safetensors(folder / "wider_model/model.safetensors", {"model.embed_tokens.weight": (1024, 768)})
    write_safetensors(folder / "same_model/model.safetensors", {"model.embed_tokens.weight": (1024, 512)})
    for rank in range(16):
        (folder / f"saved_by_16_ranks/rank_{rank}").mkdir(parents=True)
        (folder / f"saved_by_16_ranks/rank_{rank}/saved.ckpt").touch()
    return folder
