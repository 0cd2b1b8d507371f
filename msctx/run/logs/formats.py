"""The formats in which trainers log a step, and the lines with which they open and close a run.

A format sees only the message. The logger's prefix may hold any word, since MindFormers puts its folder's name there.
"""

import re
from dataclasses import dataclass

NUMBER = r"[-+]?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?)"

_LEVEL = "(?:INFO|WARNING|WARN|DEBUG|ERROR|CRITICAL)"
_STAMP = r"\d{4}[-/]\d\d[-/]\d\d[- T]\d\d:\d\d:\d\d(?:[.,]\d+)*(?:Z|[+-]\d\d:?\d\d)?"
_PREFIXES = (
    rf"(?:.*? )?- {_LEVEL} - ",  # MindFormers, and logging's usual format
    rf"[^\[]{{0,40}}\[{_LEVEL}\] +(?:\w+\([^)]*\):)?(?:{_STAMP} )?(?:\[[^\]]*:\d+\] (?:\w+[:\]] )?)?",
    rf"\[{_LEVEL}\|[^\]]*\] {_STAMP} >> ",  # transformers
    rf"\[?{_STAMP}\]? +\| *{_LEVEL} *\| \S+ - ",  # loguru
    rf"(?:\[?{_STAMP}\]?|\[[\d/ :-]+\]) +(?:[\w.]+ )?{_LEVEL}\b[ :-]*",
    rf"{_LEVEL}:[\w.]+:",
    rf"[-\\|/ ]*\[?{_STAMP}\]?[ :|-]*",
)
_PREFIX = re.compile("|".join(_PREFIXES))


def message_of(line: str) -> str:
    prefix = _PREFIX.match(line, 0, 1000)
    return line[prefix.end() if prefix else 0 :][:1000].strip()


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


@dataclass(frozen=True)
class LogFormat:
    """The groups of `step` are step, per_epoch, epoch, epochs and loss. Each may be left out."""

    name: str
    sample: str
    step: re.Pattern[str]
    closing: re.Pattern[str]  # from the start of a message
    closing_sample: str
    always_closes: bool = False  # False: the closing line is the script's own, or may be turned off
    opening: re.Pattern[str] | None = None  # shows that another run has begun in the same file
    is_of_language_models: bool = False


_OWN_CLOSING = _pattern(
    r"\W*(done|finished|train(ing)? (is )?(completed?|finished|done|success\w*)|finish(ed)? training|end train)"
    r"( (in|after) \d.*)?\W*$"
)
_LOSS = rf"(?P<loss>{NUMBER})"
_EPOCHS = r"(?P<epoch>\d+) */ *(?P<epochs>\d+)"
_STEPS = r"(?P<step>\d+) */ *(?P<per_epoch>\d+)"
_COUNT = r"\d{1,3}(?:,\d{3})+(?!\d)|\d{1,12}"
_BETWEEN = r"""[\s:=\['"]*"""

MINDFORMERS = LogFormat(
    "MindFormers",
    "{ Epoch:[  1/  2], step:[    7/  500], loss: 2.310000, per_step_time: 1432ms, lr: 1e-05, overflow cond: False",
    _pattern(rf"\{{ Epoch:\[ *{_EPOCHS}\], step:\[ *{_STEPS}\], loss: *\[?{_LOSS}?"),
    _pattern(r"\W*(Training|Predict) Over!"),
    ".........Training Over!.............",
    always_closes=True,
    opening=_pattern(r"\W*(Build context config|Build Network From Config|Starting Training Model|Init Config)"),
    is_of_language_models=True,
)
PLAIN = LogFormat(
    "a plain script",
    "step 7/500 loss 2.31",
    _pattern(
        rf"\b(?:global_|cur_)?(?:step|iter|iteration|batch){_BETWEEN}(?P<step>{_COUNT})(?!\.?\d)"
        rf"(?: */ *(?P<per_epoch>{_COUNT}))?"
    ),
    _OWN_CLOSING,
    "done",
)
KNOWN_FORMATS = (
    MINDFORMERS,
    LogFormat(
        "MindFormers' PyNative trainer",
        "{ step:[    7/  500], loss:   2.310000, per_step_time:    710ms, lr: 1.000000e-04, grad_norm:   1.500000 }",
        _pattern(rf"\{{ step:\[ *{_STEPS}\],.*? loss: *{_LOSS}?"),
        _pattern(r"Training completed|\W*Training Over!"),
        "Training completed. Final checkpoint saved.",
        always_closes=True,
        opening=_pattern("Current config:"),
        is_of_language_models=True,
    ),
    LogFormat(
        "MindSpore's LossMonitor",
        "epoch: 1 step: 7, loss is 2.31",
        _pattern(rf"^epoch: (?P<epoch>\d+) step: (?P<step>\d+), loss is \[?{_LOSS}"),
        _OWN_CLOSING,
        "done",
    ),
    LogFormat(
        "mindcv",
        "Epoch: [1/3], batch: [7/500], loss: 2.310000, lr: 0.100000, time: 1.000000s",
        _pattern(rf"^Epoch: \[{_EPOCHS}\], batch: \[{_STEPS}\], loss: {_LOSS}"),
        _pattern("Finish training!"),
        "Finish training!",
        always_closes=True,
    ),
    LogFormat(
        "mindyolo",
        "Epoch 1/600, Step 7/500, imgsize (640, 640), loss: 2.3100, lbox: 3.7577, cur_lr: 0.0003",
        _pattern(rf"^Epoch {_EPOCHS}, Step {_STEPS}, (?:imgsize \(.*?\), loss: {_LOSS}|step time)"),
        _pattern(r"End Train\.|Training completed"),
        "End Train.",
        always_closes=True,
    ),
    LogFormat(
        "mindocr",
        "epoch: [1/10] step: [7/500], loss: 2.310000, lr: 0.001000, per step time: 95.000 ms, fps: 84.21 img/s",
        _pattern(rf"^epoch: \[{_EPOCHS}\] step: \[{_STEPS}\], loss: {_LOSS}"),
        _pattern("Training completed"),
        "Training completed!",
    ),
    LogFormat(
        "mindone",
        "epoch 1, step 7, lr 0.0001000, loss 2.310000, loss scale 1, global_step 7, step_time(ms) 950.0",
        _pattern(rf"^epoch \d+, step \d+, (?:lr \S+ )?loss {_LOSS}, loss scale \d+, global_step (?P<step>\d+)"),
        _OWN_CLOSING,
        "Finished training.",
    ),
    LogFormat(
        "Megatron",
        "iteration        7/     500 | elapsed time per iteration (ms): 950.0 | lm loss: 2.31E+00 | loss scale: 1.0",
        _pattern(rf"^iteration +{_STEPS} \|(?:.*?\| lm loss: {_LOSS})?"),
        _pattern(r"\[after training is done\]"),
        "[after training is done] datetime: 2026-01-01 10:00:00",
        always_closes=True,
        opening=_pattern(r"\[after megatron is initialized\]"),
        is_of_language_models=True,
    ),
    LogFormat(
        "Hugging Face's Trainer",
        "{'loss': 2.31, 'grad_norm': 1.2, 'learning_rate': 1e-05, 'epoch': 0.1}",
        _pattern(rf"""\{{['"]loss['"]: ['"]?{_LOSS}.*['"]epoch['"]: """),
        _pattern(r"""Training completed|.*\{['"]train_runtime['"]"""),
        "{'train_runtime': 95.0, 'train_loss': 2.5, 'epoch': 3.0}",
        always_closes=True,
        opening=_pattern(r"\*+ Running training"),
    ),
    LogFormat(
        "tqdm",
        "Epoch 1:   1%|#         | 7/500 [00:07<08:13,  1.00it/s, loss=2.31]",
        _pattern(rf"^(?:epoch\W*(?P<epoch>\d+)(?: */ *(?P<epochs>\d+))?)?.*?\| {_STEPS} \[.*?\b(?:\w+_)?loss={_LOSS}"),
        _OWN_CLOSING,
        "done",
    ),
)
FORMATS = (*KNOWN_FORMATS, PLAIN)

# The fields of a line in any format.
EPOCH = _pattern(rf"\bepoch{_BETWEEN}(\d{{1,12}})\b(?!\.\d)(?: */ *(\d{{1,12}}))?")
LOSSES = _pattern(rf"(?:([^\W\d_]+)[ _/])?loss(?: is)?{_BETWEEN}({NUMBER})")
NORM = _pattern(rf"(?:global|grad)[_ ]norm{_BETWEEN}({NUMBER})")
SECONDS = _pattern(rf"(?:step[_ ]time|time per iteration)(?: ?\((ms|s)\))?[\s:=]*({NUMBER}) ?(ms\b|s\b)?")
OVERFLOW = _pattern(r"overflow cond: true|number of skipped iterations: +[1-9]")
NAN_STEPS = _pattern(r"number of nan iterations: +[1-9]")
OF_AN_EVALUATION = _pattern(r"(?<![\w/.=-])(eval(uat\w+)?|val(id\w*)?|test(ing)?|dev)(?![^\W_]|[.-]\w)|验证|评估|测试")
OF_AN_ERROR = _pattern(r"error\b|exception\b|^\w+(\.\w+)+: |^file \"")
