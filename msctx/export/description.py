"""The files beside the weights: config.json, the tokenizer, its template and the end tokens."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msctx.diagnostics import MsctxError, to_yaml
from msctx.huggingface.config_json import config_json_of
from msctx.huggingface.tokens import chat_template, has_other_tokenizer, has_tokenizer, read_json, special_tokens
from msctx.job import Job
from msctx.job.prepared import PreparedData, prepared_inputs
from msctx.system.files import write_json, write_text
from msctx.system.messages import Messenger

_COPIED = (
    "tokenizer*",
    "tokenization_*.py",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.jinja",
    "LICENSE*",
    "NOTICE*",
)


@dataclass(frozen=True)
class Description:
    base: Path | None  # the Hugging Face folder that the job's model comes from
    config: Mapping[str, Any]
    changes: list[str]  # of the base model's config.json
    prepared: PreparedData | None

    @classmethod
    def of(cls, job: Job, base: Path | None, messenger: Messenger) -> "Description":
        config, changed = config_json_of(job, read_json(base / "config.json") if base else {})
        changes = [f"{name}: {to_yaml(before)} -> {to_yaml(config[name])}" for name, before in changed.items()]
        prepared = next((record for _, record in prepared_inputs(job.inputs)), None)
        if not base or not has_tokenizer(base):
            messenger.warn("the folder gets no tokenizer; name a folder that has this model's with --model")
        elif prepared and prepared.tokenizer and has_other_tokenizer(base, prepared.tokenizer):
            raise MsctxError(f"the data was prepared with another tokenizer than that of {base}; name it with --model")
        if absent := [each.name for each in job.inputs if each.name.endswith(".parquet") and not each.path]:
            messenger.warn(f"{absent[0]} is not here, so the template and the end tokens are the base model's")
        return cls(base, config, changes if base else [], prepared)

    def write(self, folder: Path, dtype: str, *, with_config: bool) -> list[str]:
        """Returns what differs from the base model."""
        if self.base:
            for file in {file for pattern in _COPIED for file in self.base.glob(pattern) if file.is_file()}:
                shutil.copyfile(file, folder / file.name)
        ends = self._end_tokens
        if with_config:
            types = {name: dtype for name in ("torch_dtype", "dtype") if name == "torch_dtype" or name in self.config}
            write_json(folder / "config.json", {**self.config, **types, **self._own_end_token})
        generation = dict(read_json(self.base / "generation_config.json")) if self.base else {}
        generation.pop("_from_model_config", None)
        write_json(folder / "generation_config.json", generation | ({"eos_token_id": ends} if ends else {}))
        return [*self.changes, *self._write_chat_settings(folder)]

    @property
    def _end_tokens(self) -> list[int]:
        """The first is the one that the job has taught."""
        taught = self.prepared.end_tokens if self.prepared else ()
        own = sorted(special_tokens(self.base).ends) if self.base else _as_list(self.config.get("eos_token_id"))
        return list(dict.fromkeys([*taught, *own]))

    @property
    def _own_end_token(self) -> dict[str, int]:
        if self.prepared and self.prepared.end_tokens[0] not in _as_list(self.config.get("eos_token_id")):
            return {"eos_token_id": self.prepared.end_tokens[0]}
        return {}

    def _write_chat_settings(self, folder: Path) -> Iterator[str]:
        if not self.base or not self.prepared or not self.prepared.template:
            return
        settings = dict(read_json(folder / "tokenizer_config.json"))
        if self.prepared.template != chat_template(self.base):
            write_text(folder / "chat_template.jinja", self.prepared.template)
            settings["chat_template"] = self.prepared.template
            yield "the chat template is the one that the data was prepared with"
        special = special_tokens(self.base)
        end = self.prepared.end_tokens[0]
        if end not in special.ends:
            yield f"generation also stops at {special.described(end)}, which ends the data's answers"
        if settings != read_json(folder / "tokenizer_config.json"):
            write_json(folder / "tokenizer_config.json", settings)


def _as_list(tokens: Any) -> list[int]:
    return [each for each in (tokens if isinstance(tokens, list | tuple) else [tokens]) if type(each) is int]
