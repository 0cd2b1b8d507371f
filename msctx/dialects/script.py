"""The command line of MindFormers' run_mindformer.py, read as that script reads it."""

import argparse
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from msctx.config import Config, read_config
from msctx.config.config import OVERRIDE
from msctx.config.schema.releases import RELEASES, TESTED_RELEASE
from msctx.config.tree import lookup
from msctx.diagnostics import ConfigError, Diagnostic, nearest

SCRIPT_NAME = "run_mindformer.py"


def _flag(text: str) -> bool:
    return {"true": True, "false": False}[_choice(text.lower(), ("true", "false"))]


def _flag_or_name(text: str) -> bool | str:
    return _flag(text) if text.lower() in ("true", "false") else text


def _choice(text: str, known: tuple[str, ...]) -> str:
    if text not in known:
        raise argparse.ArgumentTypeError(f"expected {' or '.join(known)}")
    return text


Flags = dict[str, tuple[str, Callable[[str], Any]]]  # the key that each sets, and its type

_BEFORE_OPTIONS: Flags = {
    **{name: (f"context.{name}", kind) for name, kind in (("mode", int), ("device_id", int), ("device_target", str))},
    **{name: (name, str) for name in ("run_mode", "load_checkpoint", "src_strategy_path_or_dir", "remote_save_url")},
    **{name: (name, _flag) for name in ("do_eval", "use_parallel", "auto_trans_ckpt", "only_save_strategy", "profile")},
    **{name: (name, int) for name in ("seed", "transform_process_num")},
    "resume_training": ("resume_training", _flag_or_name),
    "strategy_load_checkpoint": ("parallel.strategy_ckpt_load_file", str),
}
_AFTER_OPTIONS: Flags = {
    **{f"{use}_dataset_dir": (f"{use}_dataset.data_loader.dataset_dir", str) for use in ("train", "eval")},
    **{name: (f"runner_config.{name}", int) for name in ("epochs", "batch_size", "gradient_accumulation_steps")},
    "sink_mode": ("runner_config.sink_mode", _flag),
    "do_sample": ("model.model_config.do_sample", _flag),
    "output_dir": ("output_dir", str),
    "trust_remote_code": ("trust_remote_code", _flag),
}
# These are no settings of the config, so they stay on the command line.
_KEPT_LISTS = ("predict_data", "modal_type", "adapter_id")
_KEPT_VALUES = ("predict_batch_size", "register_path")
_FILLED_SECTIONS = {"context", "parallel", "trainer", *RELEASES[TESTED_RELEASE].closed_sections}


@dataclass(frozen=True)
class ScriptCommand:
    words: tuple[str, ...]  # up to the script's name
    flags: argparse.Namespace
    dotted: tuple[str, ...]

    @property
    def config_path(self) -> str:
        """The script takes a relative path from its own folder."""
        return os.path.join(os.path.dirname(self.words[-1]), str(self.flags.config))

    @property
    def register_paths(self) -> list[str]:
        return [
            os.path.join(os.path.dirname(self.words[-1]), path) for path in filter(None, [self.flags.register_path])
        ]

    def config(self, path: str | None = None) -> Config:
        """Applies everything that the command changes. With `--mode 1` the script hands its file on as it is."""
        config = read_config(path or self.config_path)
        if self.flags.mode == 1:
            return config
        if config.is_pynative_file:
            _refuse("", "it would give this PyNative file to the trainer of graph mode", "add `--mode 1`")
        options = dict(map(_option, self.flags.options or ()))
        config = read_config(config, {**self._values(_BEFORE_OPTIONS), **options})
        values = self._values(_AFTER_OPTIONS)
        if self.flags.num_samples is not None:
            loaders = (f"{use}_dataset.data_loader" for use in ("train", "eval"))
            values |= {f"{loader}.num_samples": self.flags.num_samples for loader in loaders if loader in config}
        config = read_config(config, values)
        for flag, text in _pairs(self.dotted):
            config = read_config(config, {_reachable(flag, config): _dotted_value(flag, text)})
        return config

    def surprises(self) -> list[str]:
        """Lists where the script does something other than what the command seems to say."""
        options = [pair for pair in self.flags.options or () if re.search(r"=[\[(]*true\b", pair, re.IGNORECASE)]
        notes = [
            f"`--options {pair}` gives false in {SCRIPT_NAME}; write `--{pair.partition('=')[0]} True`"
            for pair in options
        ]
        changes = self.dotted or self.flags.options or len(self._values(_BEFORE_OPTIONS | _AFTER_OPTIONS)) > 1
        return [f"with `--mode 1`, {SCRIPT_NAME} drops its other flags"] if self.flags.mode == 1 and changes else notes

    def with_config(self, path: str) -> list[str]:
        """The command for a file that holds all of its settings already."""
        words = [*self.words, "--config", path, *(["--mode", "1"] if self.flags.mode == 1 else [])]
        for name in (*_KEPT_LISTS, *_KEPT_VALUES):
            if (value := getattr(self.flags, name)) is not None:
                words += [f"--{name}", *value] if name in _KEPT_LISTS else [f"--{name}={value}"]
        return words

    def _values(self, flags: Flags) -> dict[str, Any]:
        given = {key: getattr(self.flags, name) for name, (key, _) in flags.items()}
        return {key: value for key, value in given.items() if value is not None}


def script_command(words: Sequence[str]) -> ScriptCommand | None:
    """Returns None for any other command."""
    place = next((index for index, word in enumerate(words) if word.endswith(".py")), None)
    if place is None or os.path.basename(words[place]) != SCRIPT_NAME:
        return None
    parser = _Parser(add_help=False)
    parser.add_argument("--config")
    parser.add_argument("--num_samples", type=int)
    for name, (_, kind) in (_BEFORE_OPTIONS | _AFTER_OPTIONS).items():
        parser.add_argument(f"--{name}", type=kind)
    for name in ("options", *_KEPT_LISTS, *_KEPT_VALUES):
        parser.add_argument(f"--{name}", nargs=None if name in _KEPT_VALUES else "+")
    flags, rest = parser.parse_known_args(words[place + 1 :])
    if flags.config is None:  # an edited copy may have a default of its own
        return None
    return ScriptCommand(tuple(words[: place + 1]), flags, tuple(piece for word in rest for piece in word.split("=")))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _refuse("", message, "correct the script's command line")


def _refuse(key: str, reason: str, help: str) -> NoReturn:
    raise ConfigError(
        [Diagnostic("script-argument", "error", key, f"{SCRIPT_NAME} would stop: {reason}", help, OVERRIDE)]
    )


def _pairs(words: tuple[str, ...]) -> list[tuple[str, str]]:
    if len(words) % 2 or not all(flag.startswith("--") for flag in words[::2]):
        _refuse(
            "", f"`{' '.join(words)}` is not in pairs", "write each as `--dotted.key VALUE`, with no `=` in the value"
        )
    return list(zip(words[::2], words[1::2], strict=True))


def _reachable(flag: str, config: Config) -> str:
    """The script makes no new section, and cannot reach into a list."""
    key = flag.removeprefix("--")
    names = key.split(".")
    for depth in range(1, len(names)):
        section = ".".join(names[:depth])
        if not isinstance(lookup(config.written, section), Mapping) and section not in _FILLED_SECTIONS:
            near = nearest(section, map(str, config.written)) if section not in config else None
            _refuse(
                key, f"`{section}` is no section of the config", f"did you mean `{near}`?" if near else "use `--set`"
            )
    return key


def _dotted_value(flag: str, text: str) -> Any:
    number = _number(text)
    if isinstance(number, float) and number.is_integer():
        _refuse(flag[2:], f"it cannot read a whole number that is written as {text}", f"write {number:.0f}")
    if number is not None:
        return number
    with suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    return text


def _number(text: str) -> float | None:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return None


def _option(pair: str) -> tuple[str, Any]:
    key, equals, text = pair.partition("=")
    if not equals:
        _refuse(key, f"`--options {pair}` has no value", "write KEY=VALUE")
    text = text.strip("'\"").replace(" ", "")
    try:
        as_json = re.sub(r"[^][(),]+", lambda word: json.dumps(_option_scalar(word[0])), text)
        value = json.loads("[" + as_json.translate(str.maketrans("()", "[]")).replace(",]", "]").rstrip(",") + "]")
    except (ValueError, RecursionError):
        _refuse(key, f"the brackets of `{pair}` do not match", "write a list as [1,2]")
    return key, value[0] if len(value) == 1 and not text.endswith(",") else value or ""


def _option_scalar(text: str) -> Any:
    if (number := _number(text)) is not None:
        return number
    return False if text.lower() in ("true", "false") else text.strip("'\"")  # the script reads both as false
