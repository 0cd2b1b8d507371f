"""An optimizer does not know its schedulers, so each of MindSpore's is noted when it is made."""

import gc
import weakref
from functools import cache, wraps
from typing import Any

from mindspore.experimental.optim import lr_scheduler

_ROOT_CLASSES = (lr_scheduler.LRScheduler, lr_scheduler.SequentialLR, lr_scheduler.ReduceLROnPlateau)

_made: "weakref.WeakSet[Any]" = weakref.WeakSet()


@cache
def note_new_schedulers() -> None:
    for kind in _ROOT_CLASSES:
        kind.__init__ = _noting(kind.__init__)


def schedulers_of(optimizer: object) -> list[Any]:
    if any(getattr(each, "optimizer", None) is optimizer for each in _made):
        gc.collect()  # one that the script has dropped is not its scheduler
    return [each for each in _made if getattr(each, "optimizer", None) is optimizer]


def _noting(construct: Any) -> Any:
    @wraps(construct)
    def noted(self: object, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        _made.add(self)

    return noted
