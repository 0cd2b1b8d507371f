"""msctx's logger. It writes to standard error until the application sets up logging of its own."""

import logging

from msctx.diagnostics import Diagnostic

logger = logging.getLogger("msctx")


class _Fallback(logging.StreamHandler):  # type: ignore[type-arg]
    def filter(self, record: logging.LogRecord) -> bool:
        return not logging.root.handlers and len(logger.handlers) == 1


def report(diagnostic: Diagnostic) -> None:
    if diagnostic.severity == "note":
        logger.info("note[%s]: %s", diagnostic.code, diagnostic.message)
    else:
        logger.warning("%s", diagnostic)


_handler = _Fallback()
_handler.setFormatter(logging.Formatter("msctx: %(message)s"))
logger.addHandler(_handler)
logger.setLevel(logger.level or logging.INFO)
