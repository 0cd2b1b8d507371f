"""The part of a model that is computed: its first layers of each kind, and the rows of the vocabulary that are used."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msctx.huggingface import names
from msctx.huggingface.architecture import Architecture
from msctx.huggingface.tensors import TensorFiles
from msctx.job import Job
from msctx.job.weights import layer_of
from msctx.system import headers

_MOST_LAYERS = 8  # unless a later one is of another kind
_PARAMETERS = 32_000_000  # for further layers of a kind, and for the whole vocabulary
_PARAMETERS_OF_A_LAYER = 700_000_000  # past this, experts are left out
_FEWEST_EXPERTS = 16


@dataclass(frozen=True)
class Cut:
    model: Architecture  # with the layers and the experts that are kept
    vocabulary: Sequence[int] | None  # the tokens whose rows are kept; None for all

    @property
    def rows(self) -> int:
        return self.model.vocab if self.vocabulary is None else len(self.vocabulary)

    @property
    def parameters(self) -> int:
        return sum(map(self.model.layer_parameters, self.model.layers)) + 2 * self.rows * self.model.hidden


def fewer_layers(model: Architecture, job: Job) -> Architecture:
    largest = max(map(model.layer_parameters, model.layers))
    affordable = min(_PARAMETERS // largest, _MOST_LAYERS)
    first_of_each_kind = [model.layers.index(kind) + 1 for kind in set(model.layers)]
    count = min(max(affordable, *first_of_each_kind, *_periods_of(job)), job.model.layers.value)
    model = replace(model, layers=model.layers[:count])
    if largest > _PARAMETERS_OF_A_LAYER and job.model.experts.count.if_known() == model.experts:
        return replace(model, experts=min(model.experts, max(_FEWEST_EXPERTS, 2 * model.experts_per_token)))
    return model


def cut_for(model: Architecture, tokens: Sequence[int]) -> Cut:
    is_small = model.vocab * model.hidden <= _PARAMETERS
    return Cut(model, None if is_small else sorted(set(tokens)))


def _periods_of(job: Job) -> Iterator[int]:
    """A setting of the job's own may make later layers differ from the first. Yields how many layers show that."""
    for setting in job.model.layer_patterns:
        value = setting.if_known()
        if isinstance(value, tuple):
            yield from (value.index(each) + 1 for each in value)
        elif type(value) is int and setting.given:
            yield value + 1


def write_cut_folder(folder: Path, cut: Cut, target: Path) -> None:
    """The tensors keep their names and types, so that the job's own loading code reads them."""
    target.mkdir()
    for name in ("config.json", "generation_config.json"):
        if (folder / name).is_file():
            shutil.copyfile(folder / name, target / name)
    tensors = TensorFiles.of_folder(folder)
    rows = {name: _rows_of(name, cut) for name in tensors.headers if _is_kept(name, cut)}
    kept = {}
    for name, chosen in rows.items():
        header = tensors.headers[name]
        kept[name] = header if chosen is None else replace(header, shape=(len(chosen), *header.shape[1:]))
    with (target / "model.safetensors").open("wb") as file:
        file.write(headers.safetensors_header(kept, {"format": "pt"}))
        for name, chosen in rows.items():
            tensors.stored(name, chosen).tofile(file)


def _is_kept(name: str, cut: Cut) -> bool:
    expert = names.expert_of(name)
    return (layer_of(name) or 0) < len(cut.model.layers) and (expert is None or expert < cut.model.experts)


def _rows_of(name: str, cut: Cut) -> Sequence[int] | None:
    if name in (names.EMBEDDING, names.HEAD):
        return cut.vocabulary
    return range(cut.model.experts) if name.endswith(f"{names.ROUTER}.weight") else None
