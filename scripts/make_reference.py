"""Writes the reference page api.md from the source, and json.md from what the commands print. Needs no MindSpore."""

import ast
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from click.testing import CliRunner

import msctx
from msctx import api
from msctx.cli import main
from msctx.export.options import ExportResult
from msctx.huggingface.data.result import PrepareResult
from msctx.rehearsal import evidence
from msctx.rehearsal.result import RankResult
from msctx.run.measure.command import MeasureResult

ROOT = Path(__file__).resolve().parents[1]
MADE_BY = "Made by `python scripts/make_reference.py`."

API_EXAMPLE = """```python
from msctx import api

result = api.estimate("configs/ascend_8.yaml", world_size=8)
assert result.fits and result.to_dict()["verdict"] == "fits"
best = api.search("configs/ascend_8.yaml", world_size=16, global_batch=64, progress=print).ranking.candidates[0]
```"""

# What the fields mean, by their names. A name that two commands use differently has the command before it.
FIELDS = {
    "output": "the file that was written",
    "set": "the dotted keys and values that give this layout",
    "left_out": "the keys of config.json that the config has no use for",
    "next": "the commands to run next",
    "files": "one entry for each file",
    "path": "the file",
    "mindformers": "the MindFormers release that the file was checked for",
    "suited": "the releases that suit the file, if none was given or installed",
    "diagnostics": "errors first, then warnings and notes",
    "code": "the name that `msctx explain` takes",
    "severity": "error, warning or note",
    "key": "the dotted key in the config",
    "file": "the file that holds the key",
    "line": "counted from 1",
    "column": "counted from 1",
    "message": "what is wrong",
    "help": "what to do",
    "applicability": "safe, unsafe, or null without a fix",
    "fix": "the new value of each dotted key; null removes the key",
    "not_checked": "rules that could not be applied",
    "needs": "the key that the rule lacked",
    "rank": "the global rank",
    "world_size": "the number of ranks",
    "context": "the values that MindSpore gets",
    "auto_parallel": "the values for `set_auto_parallel_context`",
    "origins": "where each value came from",
    "groups": "the ranks of this rank's group along each axis",
    "steps": "the calls that `build_context` makes, in order",
    "call": "the function",
    "args": "its positional arguments",
    "kwargs": "its keyword arguments",
    "notes": "remarks that need no action",
    "fits": "false only if the verdict is `too large`",
    "verdict": "fits, tight or too large",
    "step_seconds": "of one step; in a prediction, of one token",
    **{f"{part}_seconds": "a part of that time" for part in ("compute", "communication", "bubble")},
    "device": "the chip",
    "cap_mib": "the memory that MindSpore may use",
    "parameters": "of the whole model",
    "least_mib": "the lowest estimate",
    "most_mib": "the highest estimate",
    "compared_with_dry_run": "whether estimates of this kind have been compared with MindSpore's dry run",
    "assumptions": "what the estimate does not know",
    "serving": "null in training",
    "cache_tokens": "that the config's KV cache holds",
    "tokens_that_fit": "in the largest KV cache that fits",
    "requests_that_fit": "the same, in requests of `seq_length` tokens",
    "stages": "one entry for each pipeline stage",
    "stage": "counted from 0",
    "layers": "on this stage",
    "recomputed": "layers that are recomputed",
    "static_mib": "what stays allocated",
    "peak_mib": "the peak as the dry run counts it, without fragmentation",
    "needed_mib": "the expected need on a device",
    **{
        f"{part}_mib": "see [Sizing](../guides/sizing.md#estimate)"
        for part in ("weights", "gradients", "optimizer", "activations")
    },
    "cache_mib": "the KV cache",
    "considered": "the number of layouts",
    "candidates": "the layouts that fit; the simplest of the equally fast, then fastest first",
    "tight": "like the candidates: layouts that may fit, and are faster than any that is sure to",
    "nearest_miss": "like a candidate; null unless nothing fits",
    "smallest_cluster": "like a candidate; null unless nothing fits",
    "error": "why it failed, or null",
    "comparison": "how the config's own layout compares with the first",
    "changed": "with `--write`: each value that changed",
    "ranks": "one entry for each rank",
    "passed": "whether the rank was built and compiled, and its evidence shows no fault",
    "reserved_mib": "the peak with fragmentation",
    "rehearse needed_mib": "that, and the optimizer's moments where the dry run left them out; `--memory` judges this",
    "crashed": "whether the process died without an exception",
    "source": "the line of the script",
    "note": "a limit of this result",
    "graphs": "the number of graphs that were compiled",
    "seconds": "that the rehearsal took",
    "slices": "for each split parameter, its whole shape and its shape on this rank",
    "log": "the log file",
    "strategy_file": "the strategy checkpoint",
    "real": "the parts of the job that were its own",
    "made_up": "the other parts, each with the reason",
    "unproven": "the parts that were not seen to work; with `--build-only`, also `compile`",
    **dict.fromkeys(("weights", "data", "model", "schedule", "training"), "null where this part was not real"),
    "loaded": "the network's parameters that got a tensor",
    "total": "the network's parameters, without counters and caches",
    "missing": "the names of those that stay random",
    "new": "the names of adapters that the checkpoint lacks",
    "unused": "the names of the checkpoint's tensors that fill no parameter",
    "samples": "in one epoch",
    "rehearse steps": "in all epochs",
    "tokens_per_step": "the global batch times the sequence length",
    "sample": "the first one, decoded; what counts in the loss is in [[double brackets]]",
    "batches_read": "the next four fields are of these batches",
    "tokens": "in those batches",
    "counted_tokens": "that count in the loss",
    "next_token_labels": "the counted tokens whose label is the next token",
    "largest_id": "of a token or a label",
    "labels_two_ahead": "the other counted tokens whose label is the token after the next",
    "padding": "the share of the tokens that are padding, from 0 to 1",
    "cut": "the share of the rows that end in the middle of a sample; null for a corpus",
    "end_tokens": "the model's, in a fine-tuning job",
    "learns_to_stop": "whether one of them is a label; null where that was not looked at",
    "init data": "what `prepare` prints, if `init` prepared the data; else null",
    "init steps": "in all epochs; null if the data is not here",
    "choices": "what it chose that costs something, or that you may not expect",
    "prepare seq_length": "the tokens in a row",
    "prepare samples": "that are in the file",
    "too_long": "the samples that were left out",
    "bad_records": "the records that `--skip-bad` left out",
    "prepare rows": "in the file",
    "prepare tokens": "in the file, without padding",
    "median_length": "of a sample, in tokens",
    "longest": "the tokens of the longest sample, also if it was left out",
    "unused_columns": "those that hold ids or tags, or that `--drop` names",
    "prepare notes": "what you should know of this data",
    "export output": "the folder that was written",
    "export step": "of the save",
    "tensors": "the number that the folder holds",
    "dtype": "the type of its weights",
    "save": "the save that was read",
    "export changes": "what differs from the base model's config.json and tokenizer",
    "export numbers": "as in `rehearse`, with the save against the new folder; null if they are unproven",
    "export unproven": "why there are no numbers, or null",
    "first_tokens": "the ids with which the first sample begins",
    "numbers": "null unless the job loads a Hugging Face folder, and its logits could be compared",
    "agrees": "whether MindFormers' logits are those of the folder's own model",
    "largest_difference": "between the two models' logits",
    "largest_logit": "of the folder's own model",
    "rehearse layers": "the number of layers that were computed, from the first",
    "of_layers": "the number that the model has",
    "numbers.tokens": "the number of tokens whose logits were compared",
    "vocabulary_rows": "the number of rows of the vocabulary that were computed",
    "rehearse experts": "the number of experts that were computed, from the first; null for all",
    "begins": "the part of the model in which the difference begins",
    "rehearse settings": "a message for each setting that differs from config.json",
    "turned_off": "the keys that were turned off for the CPU",
    "not_shown": "what the comparison could not have found",
    "rehearse name": "the model's class",
    "trainable": "the number of parameters that are trained",
    "of_one_rank": "true if the numbers are of one rank's slices, as in a prediction",
    "vocabulary": "its size",
    "model_type": "from the config",
    "is_of_its_type": "false if the class belongs to another `model_type`",
    "differences": "for each key of config.json that differs: its value there, and in the model",
    "optimizer": "its class",
    "weight_decays": "for each value, the number of weights that have it",
    "rate_steps": "a few steps, counted from 1",
    "learning_rates": "at those steps, for each schedule that could be computed",
    "clip_norm": "null if no gradient is clipped",
    "adapter_ranks": "of the LoRA adapters that were built",
    "loss_coefficients": "of the router's loss and of the MTP loss, where the model has them",
    "evaluation_batches": "null if no evaluation was built",
    "contradictions": "a message for each of these that the config asks otherwise",
    "total_steps": "of the whole job",
    "warmup_steps": "of the learning rate",
    "saves": "whether a callback saves; null if that is not known",
    "save_interval": "in steps",
    "save_seconds": "the interval, if it is one of time",
    "command": "the msrun command, as a list of words",
    "environment": "the variables that `launch` adds",
    "scheduler": "the one that was detected, or null",
    "nodes": "the number of hosts",
    "node_rank": "this host's number",
    "master_addr": "the address of node 0",
    "master_port": "the port on node 0",
    "workers": "the ranks of the job",
    "local_workers": "the ranks on this host",
    "resume": "null without a save to go on from; else `checkpoint`, `step`, the keys that are `set`, and `finished`",
    "retry": "whether `--max-restarts` restarts after it: always, once or never",
    "measured": "what `--measured` has measured, and what is still assumed",
    "equally_fast": "how many of the candidates are within the time model's error of the fastest",
    "probes": "with `--probes`: the files",
    "dropped": "the keys that have no counterpart",
    "reason": "what that means for the training",
    "changes": "what differs between the two jobs",
    "name": "of a resolved value, of a key, or of what follows, such as `needed_mib`",
    **dict.fromkeys(("before", "after"), "null where that job does not have it"),
    "migrate notes": "what must happen to the checkpoints and the data",
    "version": "of the file's format",
    "measure ranks": "for each: `rank`, `node`, `host`, `chip`, `tflops`, `free_mib`, `cpus`, `binding`, `is_bound`",
    "collectives": "for each: `name`, `place`, `ranks`, `gigabytes_per_second`, `latency_seconds`, `correct`",
    "measure findings": "for each: `code`, `rank`, `ranks`, `message`",
    "versions": "by package",
    "devices": "as `npu-smi` lists them",
    "problems": "what would stop a job",
    "warnings": "what may harm a job",
    "cause": "null only if the job ended well or still runs, with no finding",
    "meaning": "of the code",
    "details": "the first exception, CANN's line, the kernel, and whether the log is incomplete",
    "state": "ended well, still running, stopped (with no error), failed, or cannot tell",
    "evidence": "what the verdict rests on, the strongest first",
    "not_read": "the files beside the logs that were not read",
    "likely_cause": "from the config, or null",
    "loss_lines": "the number of those lines",
    "summary": "the same in a sentence, with the step",
    "findings": "what is wrong although the job runs",
    "step": "counted across epochs; of a finding, the first",
    "finished": "whether the job ended well",
    "seconds_left": "the steps that remain, at the time of the last 100",
    "loss": "the mean of the last tenth of the lines, but of 100 at most",
    "earlier_loss": "the mean of as many lines before those",
    "report step_seconds": "the median, without the steps that compile",
    "tokens_per_second_per_device": "with padding",
    "time_spent": "the seconds for steps, start, saves, restarts, repeated steps and other",
    "mfu": "from 0 to 1; it needs the config",
    "estimated_step_seconds": "what `estimate` gives for the config",
    "report assumptions": "what the figures take for granted, or why one is null",
    "goodput": "the share of `time_spent` that went into steps",
    "restarts": "the first step that each restart logged",
    "diagnose rank": "in `cause`, null if all ranks share the cause or the rank is not known",
    "certain": "false if the evidence is weak",
    "text": "the line of the log",
    "place": "the rank's index along each axis",
    "role": "first (it failed by itself), echo (it only waited), silent, missing or ok",
    "topo ranks": "for each local rank: its device, its CPUs and its NUMA nodes",
}
FREE_FORM = (
    "set",
    "fix",
    "context",
    "auto_parallel",
    "origins",
    "groups",
    "kwargs",
    "args",
    "environment",
    "versions",
    "time_spent",
    "place",
    "notes",
    "devices",
    "topo ranks",
)


def examples(folder):
    """Each command's words, for an output that has every field."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8}
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3", "vocab_size": 1024, **sizes}))
    (folder / "worker_0.log").write_text("step 1 loss nan\nRuntimeError: Out of Memory!!! Request memory size: 1\n")
    (folder / "bad.yaml").write_text("use_legacy: false\ntrainer: {type: X}\ncontext: {mdoe: 0}\n")
    job = ROOT / "configs/ascend_8.yaml"
    start = ["--task", "predict", "--world-size", 2]
    return {
        "init": [folder, "--task", "lora", "--world-size", 2, "--output", folder / "job.yaml"],
        "migrate": [folder / "job.yaml", "--to", "pynative", "--output", folder / "new.yaml"],
        "diff": [folder / "job.yaml", folder / "new.yaml"],
        "check": [folder / "bad.yaml"],
        "show": [job],
        "estimate": [folder, *start],
        "search": [folder, *start],
        "launch --dry-run": [job, "--", ROOT / "examples/mlp.py"],
        "doctor": [],
        "report": [folder / "worker_0.log"],
        "diagnose": [folder / "worker_0.log"],
        "topo": ["--ranks", 1],
    }


def outputs():
    with tempfile.TemporaryDirectory() as folder:
        for command, words in examples(Path(folder)).items():
            result = CliRunner().invoke(main, [*command.split(), "--format", "json", *map(str, words)])
            yield command, json.loads(result.stdout)
    yield "prepare", PrepareResult("", 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, (), "", ()).to_dict()
    yield "export", ExportResult("", 0, 0, "", "", (), None, None).to_dict()
    yield "measure", MeasureResult().to_dict()
    parts = (evidence.WeightEvidence(0, 0, [], [], []), evidence.DataEvidence(0, 0), evidence.ModelEvidence("", 0, 0))
    numbers = evidence.NumberEvidence(True, 0, 0, 0, 0, 0, 0)
    training = evidence.TrainingEvidence("", {}, [], [], None, [], {})
    shown = evidence.Evidence(*parts, evidence.ScheduleEvidence(0, 0, True), numbers, training)
    yield "rehearse", {"ranks": [asdict(RankResult(0, True).showing(shown))], "unproven": []}


def field_rows(command, value, prefix=""):
    for name, item in value.items():
        parent = prefix.removesuffix(".").rpartition(".")[2]
        key = next(each for each in (f"{parent}.{name}", f"{command} {name}", name) if each in FIELDS or each == name)
        yield f"| `{prefix}{name}` | {FIELDS[key]} |"
        if isinstance(item, dict) and key not in FREE_FORM:
            yield from field_rows(command, item, f"{prefix}{name}.")
        elif isinstance(item, list) and item and isinstance(item[0], dict) and key not in FREE_FORM:
            yield from field_rows(command, item[0], f"{prefix}{name}[].")


def json_page():
    parts = [
        f"# JSON outputs\n\n{MADE_BY}",
        "With `--format json`, a command prints one JSON object on standard output, and nothing else there. Later\n"
        "releases may add fields, and keep these. A command that cannot finish prints `error` and `diagnostics`.\n"
        "The exit status is 0 for success, 1 if the config or the job is at fault, and 2 for wrong usage.",
    ]
    for command, output in outputs():
        parts += [f"## {command}", "\n".join(["| field | meaning |", "| --- | --- |", *field_rows(command, output)])]
    return "\n\n".join(parts) + "\n"


def definition(module, name):
    """Follows imports from a module to the class or the function."""
    path = ROOT / module.replace(".", "/")
    tree = ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text())
    for node in tree.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return node
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return definition(node.module, name)
    raise LookupError(f"{module} has no {name}")


def signature(function, name):
    if any(ast.unparse(each) == "property" for each in function.decorator_list):
        return name
    arguments = function.args
    arguments.args = [each for each in arguments.args if each.arg not in ("self", "cls")]
    for argument in ast.walk(arguments):
        argument.annotation = None
    return f"{name}({ast.unparse(arguments)})"


def entry(node, name, level):
    if isinstance(node, ast.FunctionDef):
        return [f"{level} `{signature(node, name)}`", ast.get_docstring(node)]
    methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
    fields = [each for each in node.body if isinstance(each, ast.AnnAssign) and "ClassVar" not in ast.unparse(each)]
    creator = next((each for each in methods if each.name == "__init__" and name != "Context"), None)
    parts = [f"{level} `{signature(creator, name) if creator else name}`", ast.get_docstring(node)]
    if names := [f"`{each.target.id}`" for each in fields if not each.target.id.startswith("_")]:
        parts.append(f"Fields: {', '.join(names)}.")
    is_style = any(each.name == "eager" for each in methods)  # its methods are for the engines
    for method in methods if not is_style else ():
        if ast.get_docstring(method) and not method.name.startswith("_"):
            parts += entry(method, f"{name}.{method.name}", f"{level}#")
    return parts


def api_page():
    exported = ast.parse((ROOT / "msctx/sharding/__init__.py").read_text()).body[-1].value
    sharding = [name for name in ast.literal_eval(exported) if name not in msctx.__all__]
    parts = [f"# Python API\n\n{MADE_BY}"]
    for module, names in {"msctx": msctx.__all__, "msctx.api": api.__all__, "msctx.sharding": sharding}.items():
        parts += [f"## {module}", *([api.__doc__.strip(), API_EXAMPLE] if module == "msctx.api" else [])]
        for name in sorted(names, key=lambda name: (name[0].isupper(), name)):
            parts += entry(definition(module, name), name, "###")
    return "\n\n".join(filter(None, parts)) + "\n"


PAGES = {"api.md": api_page, "json.md": json_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (ROOT / "docs/reference" / name).write_text(page())
