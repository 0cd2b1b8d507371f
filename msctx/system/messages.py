"""What a command says while it works."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from msctx.diagnostics import Diagnostic


@dataclass(frozen=True)
class Message:
    """A `status` may replace the one before it, and `output` is a line of the job's own."""

    kind: Literal["status", "note", "warning", "output"]
    text: str
    diagnostic: Diagnostic | None = None

    def __str__(self) -> str:
        return self.text


Progress = Callable[[Message], object] | None


@dataclass(frozen=True)
class Messenger:
    progress: Progress = None

    def status(self, text: str) -> None:
        self._send(Message("status", text))

    def note(self, text: str) -> None:
        self._send(Message("note", text))

    def warn(self, warning: str | Diagnostic) -> None:
        diagnostic = warning if isinstance(warning, Diagnostic) else None
        self._send(Message("warning", str(warning), diagnostic))

    def output(self, line: str) -> None:
        self._send(Message("output", line))

    def _send(self, message: Message) -> None:
        if self.progress:
            self.progress(message)
