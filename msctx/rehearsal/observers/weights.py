"""Records which parameters MindFormers' own loading code fills, and from which tensors."""

import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.synchronize import Condition
from typing import Any

import mindspore
from mindspore.parallel import transform_safetensors
from mindspore.train import serialization

from msctx.job.weights import ADAPTER, COUNTER, TRAINING_STATE
from msctx.rehearsal.evidence import WeightEvidence
from msctx.rehearsal.observers.meta_tensors import is_meta, read_no_values
from msctx.system.imports import after_import, replace_everywhere

_INFERENCE_MODEL = "mindformers.parallel_core.inference.base_models.gpt.gpt_model"
_MOST_BYTES_READ = 2**31
_CONVERSION_SECONDS = 20


class WeightRecorder:
    def __init__(self) -> None:
        self.filled: set[int] = set()  # by identity, since a parameter's name grows as its cell gets a parent
        self.offered: set[str] = set()
        self.taken: set[str] = set()
        self.refused: set[str] = set()

    def attach(self) -> None:
        read_no_values()
        serialization._update_param = self._filling(serialization._update_param)
        for package in ("mindspore", "mindformers"):
            replace_everywhere(package, "load_param_into_net", self._refusing)
        file = transform_safetensors._fast_safe_open
        file.get_tensor = self._taking(file.get_tensor)
        Condition.wait_for = _giving_up(Condition.wait_for)  # type: ignore[method-assign]
        if _INFERENCE_MODEL in sys.modules:
            self._attach_to_inference(sys.modules[_INFERENCE_MODEL])
        else:
            after_import(_INFERENCE_MODEL, self._attach_to_inference)

    def weights(self, parameters: Iterable[Any], *, freezes: bool) -> WeightEvidence:
        """Unless the job `freezes` weights, a parameter that is neither trained nor stored is a constant."""
        kept = [
            each
            for each in parameters
            if not COUNTER.search(each.name) and (freezes or each.requires_grad or each.name in self.offered)
        ]
        loaded = {each.name for each in kept if id(each) in self.filled}
        others = [each.name for each in kept if each.name not in loaded]
        unused = (self.offered - self.taken | self.refused) - {each.name for each in parameters}
        return WeightEvidence(
            loaded=len(loaded),
            total=len(kept),
            missing=[name for name in others if not ADAPTER.search(name)],
            new=[name for name in others if ADAPTER.search(name)],
            unused=sorted(name for name in unused if not TRAINING_STATE.search(name) and not COUNTER.search(name)),
        )

    def _filling(self, update: Callable[..., None]) -> Callable[..., None]:
        def filled(parameter: Any, stored: Any, strict_load: bool) -> None:
            fits = parameter.shape == stored.shape or (not parameter.sliced and _is_slice(parameter, stored))
            are_floats = {parameter.dtype, stored.dtype} <= {mindspore.float32, mindspore.float16, mindspore.bfloat16}
            if not (fits and are_floats and (is_meta(stored) or parameter.shape != stored.shape)):
                update(parameter, stored, strict_load)  # which raises if the shape or the type is wrong
            self.filled.add(id(parameter))

        return filled

    def _refusing(self, load: Callable[..., Any]) -> Callable[..., Any]:
        def loaded(network: Any, *args: Any, **kwargs: Any) -> Any:
            unfilled, refused = load(network, *args, **kwargs)
            if not isinstance(network, mindspore.nn.Optimizer):
                self.refused.update(refused)
            return unfilled, refused

        return loaded

    def _taking(self, get_tensor: Callable[..., Any]) -> Callable[..., Any]:
        def taken(file: Any, name: str) -> Any:
            self.offered.update(file.tensors)
            self.taken.add(name)
            return get_tensor(file, name)

        return taken

    def _attach_to_inference(self, module: Any) -> None:
        """mcore's prediction has a loader of its own, which writes into each parameter's memory."""
        load = module.GPTModel.load_weights

        def loaded(model: Any, weights: Iterable[tuple[str, Any]], *args: Any, **kwargs: Any) -> Any:
            parameters = list(model.get_parameters())
            reads = sum(each.size * each.itemsize for each in parameters) <= _MOST_BYTES_READ
            names: list[str] = []
            for parameter in parameters:
                loader = getattr(parameter, "weight_loader", module.default_weight_loader) if reads else None
                parameter.weight_loader = self._noting(loader, names)
            return load(model, self._offering(weights, names), *args, **kwargs)

        module.GPTModel.load_weights = loaded

    def _offering(self, weights: Iterable[tuple[str, Any]], names: list[str]) -> Iterator[tuple[str, Any]]:
        for name, tensor in weights:
            names.append(name)
            self.offered.add(name)
            yield name, tensor

    def _noting(self, loader: Callable[..., None] | None, names: list[str]) -> Callable[..., None]:
        def noted(parameter: Any, *args: Any, **kwargs: Any) -> None:
            if loader:
                loader(parameter, *args, **kwargs)
            self.filled.add(id(parameter))
            self.taken.add(names[-1])

        return noted


def _is_slice(parameter: Any, stored: Any) -> bool:
    """Only the job's own graph slices a parameter. Without it, what one rank saved can only be seen to divide it."""
    if not getattr(parameter, "awaits_slicing", False) or parameter.ndim != stored.ndim:
        return False
    return all(part and whole % part == 0 for whole, part in zip(parameter.shape, stored.shape, strict=True))


def _giving_up(wait_for: Callable[..., Any]) -> Callable[..., Any]:
    """MindFormers converts each file in a process, which waits for the tensors that it needs from the other files."""

    def waited(condition: Any, predicate: Any, timeout: float | None = None) -> Any:
        if timeout is not None or not predicate.__module__.startswith("mindformers"):
            return wait_for(condition, predicate, timeout)
        if wait_for(condition, predicate, _CONVERSION_SECONDS):
            return True
        names = [cell.cell_contents for cell in predicate.__closure__ or () if isinstance(cell.cell_contents, str)]
        raise LookupError(f"no file of the checkpoint has {' or '.join(names)}, so the real job would hang")

    return waited
