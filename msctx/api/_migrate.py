from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msctx import rules
from msctx.api._cluster import naming_missing_values
from msctx.api._common import Overrides, as_json, require_choice, require_counts
from msctx.api._diff import differences
from msctx.authoring.facts import Difference
from msctx.authoring.migration import TARGETS, migrated
from msctx.config import Source, read_config
from msctx.config.commented import commented_text
from msctx.config.paths import input_files, moved_paths
from msctx.config.text import load
from msctx.diagnostics import Diagnostic, MsctxError, raise_errors
from msctx.rules.engine import raise_reading_errors
from msctx.system.files import Pathlike
from msctx.system.outputs import OutputFile

# Files may be only on the cluster, or may still have to be converted.
_ABOUT_FILES = ("missing-file", "missing-path", "pynative-weights")


@dataclass(frozen=True)
class Migrated:
    output: str
    world_size: int
    dropped: Mapping[str, str]  # by key: what that means for the training
    changes: tuple[Difference, ...]
    notes: tuple[str, ...]  # what must happen to the checkpoints and the data
    diagnostics: tuple[Diagnostic, ...]  # of the new config

    def to_dict(self) -> dict[str, Any]:
        dropped = [{"key": key, "reason": reason} for key, reason in self.dropped.items()]
        lists = {"changes": list(map(vars, self.changes)), "diagnostics": [each.to_json() for each in self.diagnostics]}
        return as_json(vars(self) | {"dropped": dropped, **lists})


@naming_missing_values()
def migrate(
    file: Source,
    *,
    to: str,
    output: Pathlike,
    overrides: Overrides = None,
    world_size: int | None = None,
    force: bool = False,
) -> Migrated:
    """Write the same job as an mcore config or a PyNative file. Another `world_size` keeps the global batch."""
    require_choice("to", to, TARGETS)
    require_counts(world_size=world_size)
    config = read_config(file, overrides)
    new_file = OutputFile(output, "migrate --output", force, input_files(config), becomes_the_users=True)
    old = rules.whole_job(read_config(config, moved_paths(config)), world_size if config.is_pynative_file else None)
    raise_reading_errors(old)
    ranks = world_size or old.world_size
    try:
        new, moves = migrated(old, to, ranks)
    except (
        ValueError,
        TypeError,
        AttributeError,
        LookupError,
    ) as error:  # a value of the wrong kind, which `check` names
        raise_errors(rules.check_job(old, _ABOUT_FILES).diagnostics)
        raise MsctxError(f"this config cannot be migrated: {error}") from error
    text = commented_text(new.config.to_dict(), f"Migrated to {to}, for {ranks} rank{'s' * (ranks > 1)}.")
    diagnostics = rules.check(load(text), world_size=ranks).diagnostics
    raise_errors(each for each in diagnostics if each.code not in _ABOUT_FILES)
    new_file.write_text(text, copy_of=config.files)
    dropped = {key: reason for move in moves for key, reason in move.dropped.items()}
    notes = tuple(note for move in moves for note in move.notes)
    changes = differences(old, rules.whole_job(read_config(output), ranks), of_both=True)
    return Migrated(str(output), ranks, dropped, changes, notes, rules.check(output, world_size=ranks).diagnostics)
