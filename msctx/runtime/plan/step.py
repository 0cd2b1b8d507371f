"""One call, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msctx.config.schema.options import OPTIONS, SECTION_CALLS
from msctx.config.tree import nested


@dataclass(frozen=True)
class Step:
    """`call` is the importable name of a function."""

    call: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"{self.call}({', '.join(arguments)})"

    def to_json(self) -> dict[str, Any]:
        return {"call": self.call, "args": list(self.args), "kwargs": dict(self.kwargs)}


def step(call: str, *args: Any, **kwargs: Any) -> Step:
    return Step(call, args, kwargs)


def steps_for(section: str, values: Mapping[str, Any]) -> list[Step]:
    """The calls that carry a section's options to MindSpore, in the table's order. The variables go first."""
    variables: dict[str, str] = {}
    calls: dict[str, Step] = {}
    table = {key.removeprefix(f"{section}."): row.via for key, row in OPTIONS.items() if key.startswith(f"{section}.")}
    routes = {name: via for name, via in table.items() if name in values}
    routes |= {name: SECTION_CALLS[section] for name in values if name not in table}
    for key, via in routes.items():
        if not via:
            continue
        value = values[key]
        function, _, keyword = via.partition(":")
        call = f"mindspore.{function}"
        if function.startswith("$"):
            variables[function[1:]] = str(int(value) if isinstance(value, bool) else value)
        elif keyword == "?":
            if value:
                calls[call] = step(call)
        elif keyword:
            name = key if keyword == "*" else keyword
            calls[call] = Step(call, (), nested({name: value}, onto=calls.get(call, step(call)).kwargs))
        else:
            calls[call] = step(call, value)
    return [*([step("os.environ.update", **variables)] if variables else []), *calls.values()]
