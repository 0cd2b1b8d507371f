"""The work of `msctx migrate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msctx import rules
from msctx.authoring.diff import differences
from msctx.authoring.facts import Difference
from msctx.authoring.migration import migrated
from msctx.config import Config, read_config
from msctx.config.commented import commented_text
from msctx.config.paths import input_files, moved_paths
from msctx.config.text import load
from msctx.diagnostics import Diagnostic, MsctxError, plural, raise_errors
from msctx.rules.engine import raise_reading_errors
from msctx.system.files import Pathlike, as_json
from msctx.system.outputs import OutputFile

# Files may be only on the cluster, or may still have to be converted.
_ABOUT_FILES = ("missing-file", "missing-path", "pynative-weights")


@dataclass(frozen=True)
class MigrateResult:
    """The config that `migrate` has written, and how its job differs."""

    output: str
    world_size: int
    dropped: Mapping[str, str]  # by key: what that means for the training
    changes: tuple[Difference, ...]
    notes: tuple[str, ...]  # what must happen to the checkpoints and the data
    diagnostics: tuple[Diagnostic, ...]  # of the new config

    def to_dict(self) -> dict[str, Any]:
        converted = {
            "dropped": [{"key": key, "reason": reason} for key, reason in self.dropped.items()],
            "changes": list(map(vars, self.changes)),
            "diagnostics": [each.to_json() for each in self.diagnostics],
        }
        return as_json(vars(self) | converted)


def migrate_config(config: Config, to: str, output: Pathlike, world_size: int | None, *, force: bool) -> MigrateResult:
    new_file = OutputFile(output, "migrate --output", force, input_files(config), becomes_the_users=True)
    old = rules.whole_job(read_config(config, moved_paths(config)), world_size if config.is_pynative_file else None)
    raise_reading_errors(old)
    ranks = world_size or old.world_size
    try:
        new, moves = migrated(old, to, ranks)
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        # The cause is a value of the wrong kind, which `check` names.
        raise_errors(rules.check_job(old, _ABOUT_FILES).diagnostics)
        raise MsctxError(f"this config cannot be migrated: {error}") from error
    text = commented_text(new.config.to_dict(), f"Migrated to {to}, for {plural(ranks, 'rank')}.")
    diagnostics = rules.check(load(text), world_size=ranks).diagnostics
    raise_errors(each for each in diagnostics if each.code not in _ABOUT_FILES)
    new_file.write_text(text, copy_of=config.files)
    dropped = {key: reason for move in moves for key, reason in move.dropped.items()}
    notes = tuple(note for move in moves for note in move.notes)
    changes = differences(old, rules.whole_job(read_config(output), ranks), of_both=True)
    return MigrateResult(str(output), ranks, dropped, changes, notes, rules.check(output, world_size=ranks).diagnostics)
