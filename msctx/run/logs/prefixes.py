"""What launchers and terminals add to a process's lines."""

import re

# Each says which process printed the line. Where it has a group, that is the rank.
_TAGS = (
    r" *(\d{1,6}):(?: |$)",  # srun --label
    r"\[[\w.@-]+, ?(\d+)\] ?<std(?:out|err)>: ?",  # Open MPI's --tag-output
    r"\[(?:rank|default|worker)[ _]?(\d+)\]: ?",  # torchrun, and those that copy it
    r"\[(\d{1,6})\](?: |$)",  # MPICH's -prepend-rank
    r"\[pod/[^\]]+\] ?",  # kubectl logs --prefix
    r"[a-z][\w.-]*[-_]\d+ +\| ?",  # docker compose
)
_TAG = re.compile("|".join(_TAGS))
_COLLECTED_AT = r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d) (?:std(?:out|err) [FP] )?"  # by a container's runtime
_PREFIX = re.compile(rf"(?:{'|'.join(_TAGS)}|{_COLLECTED_AT}(?=.*\d\d:\d\d:\d\d|(?!.*oss)))+")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")


def without_prefix(line: str) -> str:
    """A line with a loss keeps the time at which it was collected, unless it has one of its own."""
    line = _without_colour(line)
    prefix = _PREFIX.match(line)
    return line[prefix.end() :] if prefix else line


def source_of(line: str) -> int | str | None:
    """The rank that printed it, or else the name of its container. The innermost tag says most."""
    line = _without_colour(line)
    source = None
    while tag := _TAG.match(line):
        rank = next(filter(None, tag.groups()), None)
        source = int(rank) if rank else tag[0].strip()
        line = line[tag.end() :]
    return source


def _without_colour(line: str) -> str:
    return _COLOUR.sub("", line) if "\x1b" in line else line
