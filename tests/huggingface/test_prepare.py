"""`prepare` reads data as people have it, loses none of it in silence, and fills its rows."""

import bz2
import csv
import gzip
import json
import lzma
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from msctx import api
from msctx.cli import main
from msctx.diagnostics import MsctxError
from msctx.job.prepared import MOST_SAMPLES_IN_A_ROW, prepared_data
from tests.huggingface.chats import (
    CALL,
    CHAT,
    TOOLS,
    WITH_TOOLS,
    add_tokenizer,
    many_chats,
    real_template,
    samples_in,
    write_records,
)

np = pytest.importorskip("numpy")
pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
transformers = pytest.importorskip("transformers")

SYSTEM, FIRST, ANSWER, SECOND, LAST = (turn["content"] for turn in CHAT)
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
ONE_CHAT = [
    {"conversations": [{"from": SPEAKERS[turn["role"]], "value": turn["content"]} for turn in CHAT]},
    {"system": SYSTEM, "messages": CHAT[1:]},
    {"system": SYSTEM, "messages": CHAT},
    {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]},
    {"messages": json.dumps(CHAT)},
    {"system": SYSTEM, "history": [[FIRST, ANSWER]], "instruction": SECOND, "input": "", "output": LAST},
    {"System": SYSTEM, "history": CHAT[1:3], "query": SECOND, "Response": LAST, "id": "a-17", "source": "Open Orca"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return add_tokenizer(tmp_path_factory.mktemp("model"), real_template("qwen2_5"), "qwen")


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture
def prepare(model, tmp_path, monkeypatch):
    """Takes records or paths. Returns the result, and the samples in an order that does not depend on the rows."""
    monkeypatch.chdir(tmp_path)

    def prepare(data, **options):
        paths = write_records(tmp_path / "data.jsonl", data) if isinstance(data, list) else data
        result = api.prepare(model, paths, output="rows.parquet", **options)
        return result, sorted(samples_in("rows.parquet"))

    return prepare


def test_each_form_of_one_conversation_gives_the_same_sample(prepare):
    _, (expected,) = prepare([{"messages": CHAT}])
    result, samples = prepare(ONE_CHAT)
    assert samples == [expected] * len(ONE_CHAT)
    assert result.unused_columns == ("id", "source")


def test_sharegpts_tool_calls_are_openais(prepare):
    turns = [("human", "How many cards?"), ("function_call", json.dumps(CALL["function"])), ("observation", "8")]
    conversation = [{"from": role, "value": text} for role, text in [*turns, ("gpt", "There are eight.")]]
    _, samples = prepare([{"conversations": conversation, "tools": json.dumps(TOOLS)}])
    assert samples == prepare([{"messages": WITH_TOOLS[:4], "tools": TOOLS}])[1]


def test_input_and_context_follow_the_instruction(prepare):
    _, samples = prepare([{"instruction": "Sum up.", "context": "A long text.", "response": 42}])
    assert samples == prepare([{"prompt": "Sum up.\nA long text.", "completion": "42"}])[1]


def test_each_format_of_file_gives_the_same_samples(prepare, tmp_path):
    records = [{"prompt": f'Say "{n}",\nplease; 模型', "completion": f"{n}"} for n in range(5)]
    _, expected = prepare(records)
    lines = (tmp_path / "data.jsonl").read_bytes()
    files = {
        "list.json": json.dumps(records, indent=2).encode(),
        "windows.JSONL": b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n\r\n"),
        "powershell.json": json.dumps(records, ensure_ascii=False).encode("utf-16"),
        "a.jsonl.gz": gzip.compress(lines),
        "a.jsonl.bz2": bz2.compress(lines),
        "a.jsonl.xz": lzma.compress(lines),
        "a.jsonl.zst": pyarrow.compress(lines, "zstd", asbytes=True),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for name, delimiter in (("a.csv", ","), ("excel.csv", ";"), ("a.tsv", "\t")):
        with open(name, "w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=delimiter).writerows([records[0], *(each.values() for each in records), "  "])
    parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    with zipfile.ZipFile("a.zip", "w") as archive:
        for number, record in enumerate(records):
            archive.writestr(f"shards/{number}.jsonl", json.dumps(record))
    for name in (*files, "a.csv", "excel.csv", "a.tsv", "a.parquet", "a.zip"):
        assert prepare(name)[1] == expected, name


def test_parquet_does_not_add_one_tools_arguments_to_another(prepare):
    other = json.loads(json.dumps(WITH_TOOLS).replace('"of"', '"within"'))
    records = [{"messages": WITH_TOOLS}, {"messages": other}]
    parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    assert prepare("a.parquet")[1] == prepare(records)[1]


def test_a_folder_gives_its_training_data_and_says_what_it_leaves(prepare, tmp_path):
    for name in ("train-0.jsonl", "train-1.jsonl", "test-0.jsonl", ".hidden.jsonl", "dataset_info.json", "README.md"):
        write_records(tmp_path / "hub" / name, [{"messages": CHAT}])
    messages = []
    assert prepare("hub", progress=messages.append)[0].samples == 2
    assert [each.text.rpartition(": ")[2] for each in messages if each.kind == "warning"] == ["test-0.jsonl"]


def test_the_output_is_never_one_of_the_inputs(model, tmp_path):
    write_records(tmp_path / "hub/a.jsonl", [{"messages": CHAT}])
    parquet.write_table(pyarrow.Table.from_pylist([{"messages": CHAT}]), tmp_path / "hub/mine.parquet")
    with pytest.raises(MsctxError, match="is an input"):
        api.prepare(model, tmp_path / "hub", output=tmp_path / "hub/mine.parquet", force=True)
    for _ in range(2):
        assert api.prepare(model, tmp_path / "hub", output=tmp_path / "hub/rows.parquet").samples == 2


def test_a_column_of_text_is_refused_until_it_is_mapped_or_dropped(prepare):
    records = [{"ask": "a", "output": "b", "persona": ""}, {"ask": "a", "output": "b", "persona": "你是一个有用的助手"}]
    with pytest.raises(MsctxError, match=r"line 1: .*--map NAME=prompt"):
        prepare(records)
    with pytest.raises(MsctxError, match=r"line 2: the column `persona` .* `--drop persona`"):
        prepare(records, columns={"ask": "prompt"}, skip_bad=True)
    assert prepare(records, columns={"ask": "prompt"}, drop="persona")[0].unused_columns == ("persona",)
    _, samples = prepare(records[1:], columns={"ask": "prompt", "persona": "system"})
    assert samples == prepare([{"system": records[1]["persona"], "prompt": "a", "answer": "b"}])[1]
    with pytest.raises(MsctxError, match="the key of a turn `hint`"):
        prepare([{"messages": [CHAT[1] | {"hint": "look at the second card"}, CHAT[2]]}])


GOOD = json.dumps({"prompt": "a", "completion": "b"})
ANSWER = {"role": "assistant", "content": "b"}
NULL_QUESTION = json.dumps({"messages": [{"role": "user", "content": None}, ANSWER]})
MISNAMED_QUESTION = json.dumps({"messages": [{"role": "user", "text": "a"}, ANSWER]})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", f'{GOOD}\n\n{{"prompt": "a\n{GOOD}\n', "a.jsonl, line 3: this is not JSON"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "a", "completion": " "}}\n{GOOD}', "line 2: an answer of the assistant is"),
        ("a.jsonl", f'{GOOD}\n{{"messages": [{{"role": "boss"}}]}}\n{GOOD}', "line 2: turn 1 has the role 'boss'"),
        ("a.jsonl", f"{GOOD}\n{NULL_QUESTION}\n{GOOD}", "line 2: turn 1 has no content"),
        ("a.jsonl", f"{GOOD}\n{MISNAMED_QUESTION}\n{GOOD}", "line 2: turn 1 has no content"),
        ("a.jsonl", f"{GOOD}\n{json.dumps({'messages': CHAT[:2]})}\n{GOOD}", "line 2: it has no turn of the assistant"),
        ("a.jsonl", f'{GOOD}\n{{"text": "\\ud83d"}}\n{GOOD}', "line 2: it holds half a character"),
        ("a.jsonl", f'{GOOD}\n{{"input_ids": [3, 999]}}\n{GOOD}', "line 2: .* past this vocabulary"),
        ("a.json", f'[\n{GOOD},\n{GOOD},\n"text"\n]', "a.json, line 4: it is str 'text'"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\ng,h\n', "a.csv, line 4: it has 3 cells"),
    ],
)
def test_a_bad_record_is_named_or_skipped_on_request(prepare, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(MsctxError, match=message):
        prepare(name)
    assert os.listdir() == [name]
    result, _ = prepare(name, skip_bad=True)
    assert (result.samples, result.bad_records) == (2, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", f"[{GOOD},\n{GOOD}".encode(), "line 2: the list has no `]`"),
        ("a.json", f'[{GOOD},\n{{"prompt":\n a}}]'.encode(), "line 3: this is not JSON"),
        ("a.csv", "prompt,completion\na,b\n模型,训练".encode("gbk"), "line 3: this is not UTF-8"),
        ("a.csv", b"Our questions\nprompt,completion\na,b", "'Our questions'.*must be the first line"),
        ("a.csv", b'prompt,completion\na,"b\nc,d', "line 2: this is not CSV"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode(), mtime=0)[:-9], "cannot be read"),
        ("a.parquet", b"version https://git-lfs", "cannot be read"),
        ("a.xlsx", b"", "does not say its format"),
        ("a.txt", b"\n", "no usable record"),
    ],
)
def test_a_file_that_cannot_be_read_on_is_refused(prepare, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(MsctxError, match=message):
        prepare(name, skip_bad=True)


@given(st.lists(st.dictionaries(st.text(), st.text() | st.booleans() | st.floats(allow_nan=False))), st.integers(1, 9))
def test_json_is_read_alike_wherever_its_chunks_end(records, chunk):
    import io

    from msctx.huggingface.data import files

    lines = "".join(json.dumps(record) + "\n" for record in records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_CHUNK_CHARACTERS", chunk)
        assert list(files._JsonValues(io.BytesIO(lines.encode()))) == list(enumerate(records, 1))
        assert [value for _, value in files._JsonValues(io.BytesIO(json.dumps(records).encode()))] == records


def test_ready_tokens_are_shifted_once(prepare):
    expected = ([7, 8, 9, 0], [-100, 9, 0, -100])
    records = [
        {"input_ids": [7, 8, 9, 0], "labels": [-100, -100, 9, 0]},
        {"input_ids": [7, 8, 9, 0], "labels": [-100, 9, 0, -100]},
        {"input_ids": [7, 8, 9], "labels": [-100, 9, 0]},
        {"input_ids": [7, 8, 9, 0, 1], "completion_mask": [0, 0, 1, 1, 1], "attention_mask": [1, 1, 1, 1, 0]},
    ]
    assert prepare(records)[1] == [expected] * 4
    with pytest.raises(MsctxError, match="neither its tokens nor the tokens that follow"):
        prepare([{"input_ids": [7, 8, 9, 0], "labels": [9, 0, -100, -100]}])
    assert "would not learn to stop" in prepare([{"input_ids": [7, 8, 9]}])[0].notes[0]


def test_a_long_text_is_split_and_each_token_is_learnt_once(prepare, tokenizer, tmp_path):
    text = " ".join(map(str, range(200)))
    (tmp_path / "a.txt").write_text(f"{text}\n\nshort\n")
    result, samples = prepare("a.txt", seq_length=64)
    learnt = sorted(label for _, labels in samples for label in labels if label != -100)
    assert learnt == sorted([*tokenizer.encode(text)[1:], 0, *tokenizer.encode("short")[1:], 0])
    assert (result.samples, result.too_long, "1 text" in result.notes[0]) == (2, 0, True)


def test_the_rows_hold_every_sample_and_the_figures_are_theirs(prepare, tokenizer):
    records = list(many_chats(1000))
    result, samples = prepare(records, seq_length=1024)
    expected = sorted(tokenizer.apply_chat_template(each["messages"], return_dict=False) for each in records)
    assert [tokens for tokens, _ in samples] == expected
    rows = parquet.read_table("rows.parquet").to_pylist()
    assert {(len(row["input_ids"]), len(row["labels"])) for row in rows} == {(1024, 1024)}
    assert (result.samples, result.rows, result.tokens) == (1000, len(rows), sum(map(len, expected)))
    assert result.counted_tokens == sum(label != -100 for row in rows for label in row["labels"])
    assert result.padding == pytest.approx(1 - result.tokens / (1024 * len(rows))) and result.padding < 0.03


@given(st.lists(st.integers(1, 300), min_size=1, max_size=400), st.integers(300, 3000))
def test_packing_places_each_sample_once_and_overfills_no_row(lengths, row_length):
    from msctx.huggingface.data.packing import packed

    lengths = np.array(lengths, np.int32)
    rows = packed(lengths, row_length)
    assert sorted(rows.samples) == list(range(len(lengths)))
    assert all(lengths[rows[row]].sum() <= row_length for row in range(len(rows)))
    assert all(0 < len(rows[row]) <= MOST_SAMPLES_IN_A_ROW for row in range(len(rows)))


def test_tiny_samples_leave_an_entry_of_the_mask_for_the_padding(prepare):
    prepare([{"input_ids": [7, 0]}] * 300)
    assert prepared_data(Path("rows.parquet")).most_samples_in_a_row == 127


def test_a_sample_that_is_too_long_is_left_out_and_many_are_a_refusal(prepare):
    short, long = {"prompt": "a", "answer": "b"}, {"prompt": "a", "answer": "x y " * 100}
    result, samples = prepare([short] * 20 + [long], seq_length=256)
    assert (result.samples, result.too_long, len(samples)) == (20, 1, 20)
    with pytest.raises(MsctxError, match=r"5 of 10 samples .* --seq-length 512 holds them all"):
        prepare([short, long] * 5, seq_length=256)
    assert prepare([short, long] * 5, seq_length=512)[0].too_long == 0
    assert prepare([short, long] * 5, seq_length=256, skip_long=True)[0].too_long == 5


def test_without_packing_the_data_suggests_the_length(model, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"messages": CHAT}] * 3)
    result = api.prepare(model, data, output=tmp_path / "a.parquet", pack=False)
    assert (result.rows, result.seq_length) == (3, 128)
    assert parquet.read_schema(tmp_path / "a.parquet").names == ["input_ids", "labels"]


def test_the_command_shows_a_sample_and_keeps_a_private_file_private(model, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"q": "Who?", "a": "Me."}])
    data.chmod(0o600)
    words = ["prepare", str(model), str(data), "--output", str(tmp_path / "a.parquet"), "--map", "q=prompt"]
    assert CliRunner().invoke(main, [*words, "--map", "a=reply"]).exit_code == 2
    assert "assistant\\n [[Me.<|im_end|>]]" in CliRunner().invoke(main, [*words, "--map", "a=answer"]).stdout
    assert (tmp_path / "a.parquet").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_no_file(model, tmp_path, stop):
    write_records(tmp_path / "a.jsonl", [{"input_ids": [7, 0]}] * 20000)
    words = ["prepare", model, "a.jsonl", "--output", "a.parquet", "--no-pack", "--seq-length", "65536"]
    with subprocess.Popen([sys.executable, "-m", "msctx", *words], cwd=tmp_path, stderr=subprocess.PIPE) as process:
        while len(os.listdir(tmp_path)) == 1 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(stop)
        assert b"Traceback" not in process.communicate()[1]
    assert (process.returncode, os.listdir(tmp_path)) == (128 + stop, ["a.jsonl"])
