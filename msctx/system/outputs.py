"""The one rule for a file that a flag names.

It is never one of the command's inputs. It replaces an existing file only with `--force`, or if the same flag wrote
that file and nobody has changed it since. To know that, the cache keeps a digest of what each flag has written.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from msctx.diagnostics import SetupError
from msctx.system.files import Pathlike, cache_folder, keep_private, replacing, write_text

_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class OutputFile:
    """Making one raises SetupError if the path may not be written, so make it before the command's work."""

    path: Pathlike
    flag: str  # with its command, such as "report --plot"
    force: bool = False
    inputs: Sequence[Pathlike] = ()
    becomes_the_users: bool = False  # a new config is a source from then on, which a second call must not replace

    def __post_init__(self) -> None:
        if os.path.isdir(self.path):
            raise SetupError(f"{self.path} is a folder; name a file for `{self.flag}`")
        if not os.path.isfile(self.path):
            return
        if any(os.path.samefile(self.path, each) for each in self.inputs if os.path.exists(each)):
            raise SetupError(f"{self.path} is an input of this command; name another file for `{self.flag}`")
        if not self.force and os.path.getsize(self.path) and not self._is_as_we_wrote_it():
            raise SetupError(f"{self.path} exists; name another file for `{self.flag}`, or replace it with --force")

    @contextmanager
    def writing(self, *, copy_of: Sequence[Pathlike] = ()) -> Iterator[Path]:
        """Yield a path to write to, which becomes the file if the block ends well."""
        with replacing(self.path, copy_of=copy_of) as draft:
            yield draft
        if not self.becomes_the_users:
            with suppress(SetupError, OSError):  # without a cache, the next call needs --force
                write_text(self._receipt, _digest(self.path))

    def write_text(self, text: str, *, copy_of: Sequence[Pathlike] = ()) -> None:
        with self.writing(copy_of=copy_of) as draft:
            draft.write_bytes(text.encode())

    def _is_as_we_wrote_it(self) -> bool:
        with suppress(OSError):
            return self._receipt.read_bytes() == _digest(self.path).encode()
        return False

    @property
    def _receipt(self) -> Path:
        name = os.fsencode(f"{self.flag} {os.path.realpath(self.path)}")
        return cache_folder() / "written" / hashlib.sha256(name).hexdigest()


def _digest(path: Pathlike) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


@dataclass(frozen=True)
class OutputFolder:
    """Like OutputFile, but an earlier one always needs `--force`: what it was made from may be gone by now."""

    path: Path
    force: bool = False
    inputs: Sequence[Path] = ()
    untouched: Sequence[Path] = ()  # folders into which it may not go

    def __post_init__(self) -> None:
        real = self.path.resolve()
        holds_input = any(each.resolve().is_relative_to(real) for each in self.inputs)
        if holds_input or any(real.is_relative_to(each.resolve()) for each in self.untouched):
            raise SetupError(f"this command reads what is in {self.path}; name another folder for --output")
        if real.exists() and not real.is_dir():
            raise SetupError(f"{self.path} is a file; name a folder for --output")
        content = list(real.iterdir()) if real.exists() else []
        is_a_model = any(each.suffix == ".safetensors" for each in content) and not any(map(Path.is_dir, content))
        if content and not is_a_model:
            raise SetupError(f"{self.path} is not empty, and is no model's folder; name a new folder for --output")
        if content and not self.force:
            raise SetupError(f"{self.path} exists; name another folder for --output, or replace it with --force")

    @contextmanager
    def writing(self, *, copy_of: Sequence[Pathlike] = ()) -> Iterator[Path]:
        """Yields a new folder, which takes the path if the block ends well."""
        real = self.path.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=real.parent, prefix=f".{real.name[-50:]}-") as scratch:
            draft = Path(scratch, "new")
            earlier = Path(scratch, "earlier")
            draft.mkdir()
            yield draft
            keep_private(draft, copy_of)
            replace(self)  # checks again, since the work may have taken long
            try:
                if real.exists():
                    real.rename(earlier)
                draft.rename(real)
            finally:
                if earlier.exists() and not real.exists():
                    earlier.rename(real)
