"""The datasets, model folders and tokenizers that a job reads, judged by their headers alone."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from msctx.config.paths import is_placeholder
from msctx.dialects import ANY_TRAINER
from msctx.job import Job
from msctx.job.inputs import Input, has_tokenizer
from msctx.job.prepared import prepared_data
from msctx.rules.rule import Finding, Findings, rule
from msctx.rules.topics.examples import CORPUS, LOADER
from msctx.system import headers

_MOST_FILES = 2000
_PUBLISHERS = ("Qwen", "deepseek-ai", "meta-llama", "mistralai", "zai-org", "THUDM", "ZhipuAI", "Tele-AI", "TeleAI")


@rule("error", bad={"load_checkpoint": "absent"}, good={"load_checkpoint": None}, on_its_host=True)
def missing_path(job: Job) -> Findings:
    """A checkpoint, strategy, model folder, dataset or tokenizer that the trainer will read is not there.

    Paths are relative to the job's working folder. It is an error in `doctor`, `launch` and `build_context`.
    `check` only warns, since it may run on another machine. Remote paths are not missing. MindFormers takes
    no name on a model hub for `pretrained_model_dir`.
    """
    will_read = job.task.is_whole and not job.environ.get("MS_SIMULATION_LEVEL")  # a dry run often lacks its files
    for each in job.inputs:
        if (
            each.path is None
            and not each.meant
            and not each.is_remote
            and (job.on_its_host or not is_placeholder(each.name))
        ):
            what = f"{each.name}.idx with {each.name}.bin" if each.content == "corpus" else each.name
            advice = "correct the path" + (", without its ending" if each.content == "corpus" else "")
            if not job.on_its_host:
                advice += "; if it exists only on the cluster, `msctx doctor` checks it there"
            is_optional = each.content == "model" and not _needs_folder(job)
            confirmed = job.on_its_host and will_read and not is_optional
            if each.content == "model" and _is_a_name_on_the_hub(each.name):
                advice = f"MindFormers downloads nothing: fetch {each.name} first, and name its folder"
                confirmed = will_read and not is_optional
            yield Finding(each.setting, f"there is no {what}", advice=advice, confirmed=confirmed)


def _is_a_name_on_the_hub(name: str) -> bool:
    publisher, _, model = name.partition("/")
    return publisher in _PUBLISHERS and bool(model) and "/" not in model


@rule(
    "error",
    bad={**CORPUS, f"{LOADER}.config.data_path": ["1", "corpus.bin"]},
    good={f"{LOADER}.config.data_path": ["1", "corpus"]},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def wrong_path(job: Job) -> Findings:
    """The files are here, and the path does not name them as the loader needs.

    Megatron's loader takes a corpus by the start that its .bin and .idx files share.
    """
    for each in job.inputs:
        if not each.meant:
            continue
        written = each.setting.value
        fix = (
            [each.meant if item == each.name else item for item in written]
            if isinstance(written, tuple)
            else each.meant
        )
        message = f"there is no {each.name}.idx, but there is {each.meant}.idx"
        yield Finding(each.setting, message, {each.setting: fix}, f"write {each.meant}")


def _needs_folder(job: Job) -> bool:
    """A legacy model only takes its weights from there, if it has any."""
    return job.model.code.conversion is not None or not job.task.trains


@rule("note", bad={"load_checkpoint": "<your weights>"}, good={"load_checkpoint": None})
def path_to_fill_in(job: Job) -> Findings:
    """`msctx init` writes `<...>` for a path that it was not given. `launch` refuses the job until it is filled in."""
    for each in job.inputs:
        if each.path is None and is_placeholder(each.name) and not job.on_its_host:
            yield Finding(each.setting, "this path is still to be filled in", advice=f"write {each.name[1:-1]}")


@rule(
    "error",
    bad={"train_dataset.data_loader": {"type": "MindDataset", "dataset_files": "notes.txt"}},
    good={"train_dataset": None},
    dialects=ANY_TRAINER,
    after_setup=True,
)
def data_format(job: Job) -> Findings:
    """A dataset or a tokenizer is not in the format that its loader reads, or is truncated."""
    for each in job.inputs:
        try:
            for path, read in islice(_files(each), _MOST_FILES):
                name = path
                read(path)
        except (ValueError, OSError) as error:
            yield Finding(
                each.setting, f"{name} {headers.reason(error)}", advice="make or copy it again, or name another"
            )


def _files(given: Input) -> Iterator[tuple[Path, Callable[[Path], object]]]:
    if given.path is None:
        return
    if given.content == "corpus":
        yield given.path, headers.megatron_corpus
    elif given.content == "mindrecord":
        records = headers.mindrecord_files(given.path)
        yield from ((path, headers.mindrecord) for path in records or [given.path / "*.mindrecord"])
    elif given.content in ("data", "tokenizer") and given.path.suffix in (".json", ".jsonl"):
        yield given.path, headers.json_data
    elif given.content == "data" and given.path.suffix == ".parquet" and given.path.is_file():
        yield given.path, prepared_data


@rule("error", bad={"pretrained_model_dir": "empty_folder"}, good={"pretrained_model_dir": None}, after_setup=True)
def model_folder(job: Job) -> Findings:
    """`pretrained_model_dir` is a Hugging Face folder. It needs config.json, and for prediction a tokenizer."""
    for each in job.inputs:
        if each.content != "model" or each.path is None or not _needs_folder(job):
            continue
        if not (each.path / "config.json").exists():
            yield Finding(each.setting, f"{each.name} holds no config.json", advice="name the folder that holds it")
        elif job.task.predicts and not job.data.processor.given and not has_tokenizer(job.inputs):
            advice = "copy the model's tokenizer files into it"
            is_whole = bool(headers.whole_files(each.path))  # a config.json alone stands for a folder on the cluster
            yield Finding(each.setting, f"{each.name} holds no tokenizer", advice=advice, confirmed=is_whole)
