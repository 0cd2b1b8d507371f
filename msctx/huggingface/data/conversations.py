"""The turns of OpenAI's and ShareGPT's conversations, in the one form that chat templates take."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from msctx.huggingface.data.files import BadRecord

Turn = dict[str, Any]
LeaveUnused = Callable[[str, object], None]

_CALL = "function_call"
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "tool_response": "tool",
    "ipython": "tool",
    _CALL: _CALL,
    "tool_call": _CALL,
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "loss", "train")  # OpenAI's, ms-swift's and Axolotl's


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tools: list[Any]
    unlearnt: Collection[int] = ()  # the indexes of the assistant's turns that do not count in the loss


def make_conversation(
    written: list[Any], system: object, tools: object, drop: Collection[str], leave_unused: LeaveUnused
) -> Conversation:
    """Raises BadRecord."""
    turns = []
    unlearnt = []
    if system:
        turns.append({"role": "system", "content": as_text(system, "its system prompt")})
    for number, each in enumerate(written, 1):
        if not isinstance(each, dict):
            raise BadRecord(f"turn {number} is {str(each)[:40]!r}, and no object with a role and a content")
        keys = {name: value for name, value in each.items() if value is not None and name not in drop}
        turn = _turn(keys, f"turn {number}")
        if keys and not _counts(keys):
            unlearnt.append(len(turns))
        if turns != [turn] or not system:  # some files have the system prompt in both places
            turns.append(turn)
        for name, value in keys.items():
            leave_unused(name, value)
    if not any(turn["role"] == "assistant" and index not in unlearnt for index, turn in enumerate(turns)):
        raise BadRecord("it has no turn of the assistant to learn from")
    return Conversation(turns, as_list(tools or [], "its tools"), unlearnt)


def _turn(keys: dict[str, Any], name: str) -> Turn:
    """Takes the keys that it uses."""
    speaker = keys.pop("role", None) or keys.pop("from", None)
    role = _ROLES.get(str(speaker).lower())
    if not role:
        raise BadRecord(f"{name} has the role {speaker!r}; expected system, user, assistant or tool")
    if role != "assistant" and not keys.keys() & {"content", "value"}:
        raise BadRecord(f"{name} has no content; give its text as `content`")
    content = keys.pop("content") if "content" in keys else keys.pop("value", "")
    if role == _CALL:
        return {"role": "assistant", "content": "", "tool_calls": _calls(content, name)}
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    turn: Turn = {"role": role, "content": as_text(content, name)}
    if keys:
        turn |= {key: keys.pop(key) for key in ("name", "tool_call_id") if key in keys}
    if keys and role == "assistant":
        turn |= _of_assistant(keys, name)
    if role == "assistant" and not turn["content"].strip() and "tool_calls" not in turn:
        raise BadRecord("an answer of the assistant is empty")
    return turn


def _of_assistant(keys: dict[str, Any], name: str) -> Turn:
    found: Turn = {}
    if calls := keys.pop("tool_calls", None) or keys.pop(_CALL, None):
        found["tool_calls"] = _calls(calls, name)
    if key := next((key for key in _REASONING if keys.get(key)), None):
        found["reasoning_content"] = as_text(keys.pop(key), f"the reasoning of {name}")
    return found


def _counts(keys: dict[str, Any]) -> bool:
    weights = [keys.pop(name) for name in _WEIGHTS if name in keys]
    if any(weight not in (0, 1) for weight in weights):
        raise BadRecord(f"a turn has the weight {weights[0]!r}; expected 0 or 1")
    return all(weights)


def _calls(written: object, name: str) -> list[Turn]:
    calls = []
    for call in as_list(written, f"the tool call of {name}"):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRecord(f"a tool call of {name} has no name")
        arguments = function.get("arguments", function.get("parameters", {}))
        own = {"id": call["id"]} if "id" in call else {}
        calls.append(own | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def as_text(value: object, what: str) -> str:
    """OpenAI's content may be a list of parts."""
    if isinstance(value, str):
        return value
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
        return "".join(as_text(part["text"], what) for part in value)
    raise BadRecord(f"{what} must be text, not {str(value)[:60]}")


def as_list(value: object, what: str) -> list[Any]:
    """A table's cell holds it as JSON."""
    if isinstance(value, str):
        value = from_json(value, what)
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        raise BadRecord(f"{what} must be a list, not {str(value)[:60]}")
    return value


def from_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadRecord(f"{what} must be JSON, not {text[:60]!r}") from error
