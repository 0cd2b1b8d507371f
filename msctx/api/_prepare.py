from collections.abc import Iterable, Mapping
from pathlib import Path

from msctx.api._common import listed, own_errors, require_counts
from msctx.diagnostics import MsctxError, SetupError, UsageError
from msctx.huggingface.data.options import INSTALL_ADVICE, DataOptions, missing_libraries
from msctx.huggingface.data.result import PrepareResult
from msctx.huggingface.tokens import has_tokenizer
from msctx.system.files import Pathlike
from msctx.system.messages import Messenger, Progress
from msctx.system.outputs import OutputFile

__all__ = ["PrepareResult", "prepare"]


@own_errors()
def prepare(
    model_dir: Pathlike,
    data: Pathlike | Iterable[Pathlike],
    *,
    output: Pathlike,
    seq_length: int | None = None,
    pack: bool = True,
    columns: Mapping[str, str] | None = None,
    drop: str | Iterable[str] = (),
    skip_bad: bool = False,
    skip_long: bool = False,
    trust_remote_code: bool = False,
    force: bool = False,
    progress: Progress = None,
) -> PrepareResult:
    """Write fine-tuning data as rows of tokens, in the model's chat template. `columns` is the command's `--map`."""
    require_counts(2, seq_length=seq_length)
    options = DataOptions(dict(columns or {}), listed(drop), skip_bad, skip_long, trust_remote_code)
    model = Path(model_dir)
    paths = [Path(each) for each in listed(data)]
    if not paths:
        raise UsageError("name at least one file of data")
    if Path(output).suffix != ".parquet":
        raise UsageError(f"--output is {output}; expected a name that ends in .parquet")
    if not has_tokenizer(model):
        raise MsctxError(f"{model} holds no tokenizer; name the folder of a Hugging Face model")
    if missing := missing_libraries():
        raise SetupError(f"`prepare` needs libraries that are not here ({', '.join(missing)}); {INSTALL_ADVICE}")
    from msctx.huggingface.data.prepare import tokenized

    file = OutputFile(output, "prepare --output", force, paths)
    with tokenized(model, paths, file, options, Messenger(progress)) as tokens:
        return tokens.write(tokens.plan(seq_length, pack=pack))
