"""A conversation in the model's own chat template, and where the assistant's turns are in that text.

Few templates mark those turns, and many write a turn differently once another follows. So the template is asked,
with made-up conversations, what it writes before an answer and which token it writes after one. Each real
conversation is then written once, and every part of it must be found where it belongs.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

from msctx.diagnostics import MsctxError
from msctx.huggingface.data.conversations import Conversation, Turn, from_json
from msctx.huggingface.data.files import BadRecord

Span = tuple[int, int]

_PLAIN_TURNS = (
    "{% for message in messages %}{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt }}"
)
_QUESTION = {"role": "user", "content": "QuestionOfProbe"}
_ANSWER = {"role": "assistant", "content": "AnswerOfProbe"}
_RESULT = {"role": "tool", "content": "ResultOfProbe", "name": "probe", "tool_call_id": "abcdefghi"}
_NEXT_TURNS = [{"role": "user", "content": "Another"}, {"role": "assistant", "content": "Reply"}]
_ARGUMENTS = {"key": "ValueOfProbe"}
_NO_PLACE = "the model's chat template has no place for"


@dataclass(frozen=True)
class Chat:
    text: str
    learnt: list[Span]  # in characters
    lost_reasonings: int  # of earlier turns, which many templates leave out on purpose


def plain_template(*, with_start_token: bool) -> str:
    return "{{ bos_token }}" + _PLAIN_TURNS if with_start_token else _PLAIN_TURNS


class ChatTemplate:
    """`end_tokens` are those at which the model's generation stops."""

    def __init__(self, tokenizer: Any, end_tokens: Collection[str]) -> None:
        self.tokenizer = tokenizer
        try:
            self.after_question = self._opening([_QUESTION])
            self.end_of_turn = self._end_of_turn()
        except BadRecord as error:
            raise MsctxError(f"with a question and its answer, {error}") from error
        self.ends = re.compile("|".join(map(re.escape, {self.end_of_turn, *end_tokens})))
        self.after_result = self.after_question
        if self._call_form:
            self.after_result = self._opening([_QUESTION, self._call_of_probe(*self._call_form), _RESULT])
        self.markers = re.compile("|".join([self.ends.pattern, *map(re.escape, self._openings)]))

    def chat_of(self, conversation: Conversation) -> Chat:
        """Raises BadRecord."""
        turns = [self._with_calls(turn) if "tool_calls" in turn else turn for turn in conversation.turns]
        tools = conversation.tools
        text = self._render(turns, tools)
        searched = text
        if tools or any(len(turn) > 2 or self.markers.search(turn["content"]) for turn in turns):
            searched = self._with_markers_hidden(text, turns, tools)
        spans = list(self._answers(searched, turns))
        if spans[-1][1] > len(text):  # such a template leaves the end token to the next turn
            text += self.end_of_turn
        answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        lost = sum(
            _lost_reasoning(turns[index], text[start:end], is_last=index == len(turns) - 1)
            for index, (start, end) in zip(answers, spans, strict=True)
        )
        _require_context(turns, tools, text, spans)
        learnt = [span for index, span in zip(answers, spans, strict=True) if index not in conversation.unlearnt]
        return Chat(text, learnt, lost)

    def _render(self, turns: list[Turn], tools: list[Any] | None = None, *, prompted: bool = False) -> str:
        try:
            options = {"tools": tools or None, "add_generation_prompt": prompted, "tokenize": False}
            return str(self.tokenizer.apply_chat_template(turns, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRecord(f"the model's chat template fails: {error}") from error

    def _answers(self, text: str, turns: list[Turn]) -> Iterator[Span]:
        position = 0
        previous = None
        for turn in turns:
            if turn["role"] == "assistant":
                opening = self.after_result if previous == "tool" else self.after_question
                found = text.find(opening, position)
                if found < 0:
                    raise BadRecord(f"{_NO_PLACE} a turn of the assistant after {previous or 'no turn'}")
                start = found + len(opening)
                end = self.ends.search(text, start)
                position = end.start() if end else len(text)
                yield start, end.end() if end else len(text) + len(self.end_of_turn)
            previous = turn["role"]

    def _with_markers_hidden(self, text: str, turns: list[Turn], tools: list[Any]) -> str:
        """A turn may quote the template's own markers. In this text of the same length, it does not."""
        hidden = self._hidden([turns, tools])
        if hidden == [turns, tools]:
            return text
        searched = self._render(*hidden)
        if len(searched) != len(text):
            raise BadRecord("it quotes the markers of the model's chat template, which then writes it differently")
        return searched

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.markers.sub(lambda found: re.sub(r"\S", "_", found[0]), value)
        if isinstance(value, dict):
            return {name: self._hidden(item) for name, item in value.items()}
        return list(map(self._hidden, value)) if isinstance(value, list) else value

    @property
    def _openings(self) -> set[str]:
        return {self.after_question.strip(), self.after_result.strip()}

    def _opening(self, turns: list[Turn]) -> str:
        """Returns what stands between these turns and an answer, wherever that is in a conversation."""

        def after(text: str) -> str:
            return text.partition(turns[-1]["content"])[2].partition(_ANSWER["content"])[0]

        forms = [self._render(turns, prompted=True), self._render([*turns, _ANSWER])]
        forms.append(self._render([*turns, _ANSWER, *_NEXT_TURNS]))
        shared = commonprefix([after(form) for form in forms])
        opening = shared.removeprefix(after(self._render(turns))) or shared
        if not opening.strip():
            raise MsctxError("the model's chat template writes nothing that shows where an answer begins")
        return opening

    def _end_of_turn(self) -> str:
        text = self._render([_QUESTION, _ANSWER, *_NEXT_TURNS])
        between = text.partition(_ANSWER["content"])[2].partition(_NEXT_TURNS[0]["content"])[0]
        tokens = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in between]
        if not tokens:
            raise MsctxError(
                f"the model's chat template follows an answer with {between!r}, which holds no special token of its "
                "tokenizer, so the model could not learn to stop; give the folder the template of this tokenizer"
            )
        return str(min(tokens, key=lambda token: (between.index(token), -len(token))))

    @staticmethod
    def _call_of_probe(content: str | None, kinds: Collection[type]) -> Turn:
        arguments = _ARGUMENTS if dict in kinds else json.dumps(_ARGUMENTS)
        function = {"name": _RESULT["name"], "arguments": arguments}
        call = {"id": _RESULT["tool_call_id"], "type": "function", "function": function}
        return {"role": "assistant", "content": content, "tool_calls": [call]}

    @cached_property
    def _call_form(self) -> tuple[str | None, list[type]] | None:
        """Returns the content of a turn that only calls a tool, and the types of arguments that are written rightly."""
        for content in ("", None):
            kinds: list[type] = [
                each for each in (dict, str) if self._writes_call(self._call_of_probe(content, [each]))
            ]
            if kinds:
                return content, kinds
        return None

    def _writes_call(self, call: Turn) -> bool:
        try:
            text = self._render([_QUESTION, call, _RESULT, _ANSWER])
        except BadRecord:
            return False
        return _ARGUMENTS["key"] in text and '\\"key' not in text

    def _with_calls(self, turn: Turn) -> Turn:
        if not self._call_form:
            raise BadRecord(f"{_NO_PLACE} tool calls; use a model whose template has one")
        empty, kinds = self._call_form
        calls = []
        for call in turn["tool_calls"]:
            arguments = call["function"]["arguments"]
            if isinstance(arguments, str) and str not in kinds:
                arguments = from_json(arguments or "{}", "the arguments of a tool call")
            elif not isinstance(arguments, str) and dict not in kinds:
                arguments = json.dumps(arguments, ensure_ascii=False)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        return turn | {"content": turn["content"] or empty, "tool_calls": calls}


def _lost_reasoning(turn: Turn, written: str, *, is_last: bool) -> bool:
    """Raises BadRecord if anything else of the assistant's turn is not `written`."""
    thought, _, answer = (turn["content"] or "").rpartition("</think>")
    if answer.strip() not in written:
        raise BadRecord(f"{_NO_PLACE} the assistant's text {answer[:40]!r}")
    if any(call["function"]["name"] not in written for call in turn.get("tool_calls", ())):
        raise BadRecord(f"{_NO_PLACE} this turn's tool calls")
    thoughts = (thought.rpartition("<think>")[2], turn.get("reasoning_content", ""))
    is_lost = any(each.strip() not in written for each in thoughts)
    if is_lost and is_last:
        raise BadRecord(f"{_NO_PLACE} reasoning; take it out of the data, or use `--drop` with its key")
    return is_lost


def _require_context(turns: list[Turn], tools: list[Any], text: str, answers: list[Span]) -> None:
    """Raises BadRecord if a tool, or another's turn, is not in the text."""
    for turn in turns:
        content = "" if turn["role"] == "assistant" else turn["content"].strip()
        if content not in text and json.dumps(content, ensure_ascii=False)[1:-1] not in text:
            raise BadRecord(f"{_NO_PLACE} this {turn['role']} turn: {content[:40]!r}")
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else {}
        name = str(function.get("name", "")) if isinstance(function, dict) else ""
        if name and text.count(name) == sum(text.count(name, start, end) for start, end in answers):
            raise BadRecord(f"{_NO_PLACE} a list of tools; use a model whose template has one, or `--drop tools`")
