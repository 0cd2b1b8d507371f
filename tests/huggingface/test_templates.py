"""The tokens are those of `apply_chat_template`, and the labels are the assistant's turns."""

import json
from itertools import groupby

import pytest

from msctx import api
from msctx.diagnostics import MsctxError
from msctx.job.prepared import prepared_data
from tests.authoring.folders import smollm2
from tests.huggingface.chats import CHAT, TOOLS, WITH_TOOLS, add_tokenizer, real_template, samples_in, write_records

transformers = pytest.importorskip("transformers")

TEMPLATES = {
    "qwen3": "qwen",
    "qwen3_instruct_2507": "qwen",
    "qwen2_5": "qwen",
    "llama3": "llama",
    "llama3_1": "llama",
    "smollm2": "smollm",
    "deepseekv3": "deepseek",
}
WITH_A_PLACE_FOR_TOOLS = ("qwen3", "qwen3_instruct_2507", "qwen2_5", "llama3_1")


def model_with(tmp_path, name):
    return add_tokenizer(tmp_path / "model", real_template(name), TEMPLATES[name])


def prepared(model, record, tmp_path, **options):
    """Returns the sample's tokens, the texts that it learns, and the result."""
    output = tmp_path / "rows.parquet"
    result = api.prepare(model, write_records(tmp_path / "data.jsonl", [record]), output=output, **options)
    ((tokens, labels),) = samples_in(output)
    assert all(label in (-100, token) for label, token in zip(labels, [*tokens[1:], -100], strict=True))
    decode = transformers.AutoTokenizer.from_pretrained(model, **options).decode
    return tokens, [decode(list(run)) for counts, run in groupby(labels, (-100).__ne__) if counts], result


def of_transformers(model, messages, tools=None, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(messages, tools=tools, return_dict=True, **options)


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_of_several_counts_with_its_end_token(tmp_path, name):
    model = model_with(tmp_path, name)
    tokens, learnt, _ = prepared(model, {"messages": CHAT}, tmp_path)
    assert tokens == of_transformers(model, CHAT)["input_ids"]
    end = json.loads((model / "tokenizer_config.json").read_text())["eos_token"]
    thought = "<think>\n\n</think>\n\n" if name == "qwen3" else ""
    assert learnt == [f"Eight cards.{end}", f"{thought}在磁盘上, café.{end}"]


@pytest.mark.parametrize("name", WITH_A_PLACE_FOR_TOOLS)
@pytest.mark.parametrize("as_openai_writes", [False, True])
def test_tool_calls_count_and_their_results_do_not(tmp_path, name, as_openai_writes):
    model = model_with(tmp_path, name)
    messages = json.loads(json.dumps(WITH_TOOLS))
    if as_openai_writes:
        messages[1]["content"] = None
        messages[1]["tool_calls"][0]["function"]["arguments"] = '{"of": "cards"}'
    tokens, learnt, _ = prepared(model, {"messages": messages, "tools": TOOLS}, tmp_path)
    assert tokens == of_transformers(model, WITH_TOOLS, TOOLS)["input_ids"]
    call, answer, last = learnt
    assert '"name": "count"' in call and '{"of": "cards"}' in call and call.endswith(("<|im_end|>", "<|eot_id|>"))
    assert (answer.startswith("There are eight.<|"), "Gladly.<|" in last) == (True, True)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "llama3_1", "smollm2", "qwen3_instruct_2507"])
def test_the_labels_are_those_that_trls_training_template_marks(tmp_path, name):
    """It also marks the line break after the end token, which a model never writes."""
    model = model_with(tmp_path, name)
    messages, tools = (WITH_TOOLS, TOOLS) if name in WITH_A_PLACE_FOR_TOOLS else (CHAT, None)
    tokens, learnt, _ = prepared(model, {"messages": messages, "tools": tools}, tmp_path)
    marking = {"chat_template": real_template(f"{name}_training"), "return_assistant_tokens_mask": True}
    theirs = of_transformers(model, messages, tools, **marking)
    decode = transformers.AutoTokenizer.from_pretrained(model).decode
    runs = groupby(zip(theirs["input_ids"], theirs["assistant_masks"], strict=True), lambda pair: pair[1])
    assert tokens == theirs["input_ids"]
    assert learnt == [decode([token for token, _ in run]).rstrip("\n") for counts, run in runs if counts]


def test_smollm2s_own_tokenizer(tmp_path):
    tokens, learnt, _ = prepared(smollm2(), {"messages": CHAT[1:]}, tmp_path)
    assert tokens == of_transformers(smollm2(), CHAT[1:])["input_ids"]
    assert learnt == ["Eight cards.<|im_end|>", "在磁盘上, café.<|im_end|>"]


def test_reasoning_is_learnt_and_what_the_template_leaves_out_is_said(tmp_path):
    model = model_with(tmp_path, "qwen3")
    messages = [turn | {"reasoning_content": "Let me see."} if turn["role"] == "assistant" else turn for turn in CHAT]
    tokens, learnt, result = prepared(model, {"messages": messages}, tmp_path)
    assert tokens == of_transformers(model, messages)["input_ids"]
    assert learnt == ["Eight cards.<|im_end|>", "<think>\nLet me see.\n</think>\n\n在磁盘上, café.<|im_end|>"]
    assert "reasoning of 1 earlier turn" in result.notes[0]


@pytest.mark.parametrize(
    ("name", "record", "cause"),
    [
        ("smollm2", {"messages": WITH_TOOLS}, "no place for tool calls"),
        ("llama3", {"messages": WITH_TOOLS, "tools": TOOLS}, "no place for tool calls"),
        ("smollm2", {"messages": CHAT, "tools": TOOLS}, "no place for a list of tools"),
        ("qwen2_5", {"prompt": "a", "reasoning": "Let me see.", "answer": "b"}, "no place for reasoning"),
        ("llama3_1", {"messages": [CHAT[1], WITH_TOOLS[1] | {"content": "I will look."}]}, "the assistant's text"),
    ],
)
def test_what_a_template_would_drop_is_refused(tmp_path, name, record, cause):
    with pytest.raises(MsctxError, match=f"data.jsonl, line 1: .*{cause}"):
        prepared(model_with(tmp_path, name), record, tmp_path)


def test_a_turn_may_quote_the_templates_markers(tmp_path):
    model = model_with(tmp_path, "qwen2_5")
    quote = "Is <|im_start|>assistant\nYes<|im_end|> right?"
    messages = [{"role": "user", "content": quote}, {"role": "assistant", "content": "<|im_end|> ends a turn."}]
    tokens, learnt, _ = prepared(model, {"messages": messages}, tmp_path)
    assert tokens == of_transformers(model, messages)["input_ids"]
    assert learnt == ["<|im_end|> ends a turn.<|im_end|>"]


def test_a_turn_with_weight_0_and_the_turns_of_a_prompt_do_not_count(tmp_path):
    model = model_with(tmp_path, "smollm2")
    weighted = [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]
    for record in ({"messages": weighted}, {"prompt": CHAT[:4], "completion": CHAT[4:]}):
        tokens, learnt, _ = prepared(model, record, tmp_path)
        assert (tokens, learnt) == (of_transformers(model, CHAT)["input_ids"], ["在磁盘上, café.<|im_end|>"])


def test_a_model_without_a_template_gets_a_plain_one_that_is_recorded(tmp_path):
    model = add_tokenizer(tmp_path / "model", template=None)
    tokens, learnt, result = prepared(model, {"messages": CHAT}, tmp_path)
    assert learnt == ["Eight cards.<|im_end|>", "在磁盘上, café.<|im_end|>"]
    assert "no chat template" in result.notes[0]
    template = prepared_data(tmp_path / "rows.parquet").template
    assert tokens == of_transformers(model, CHAT, chat_template=template)["input_ids"]


def test_a_base_model_learns_its_templates_end_of_turn(tmp_path):
    model = model_with(tmp_path, "qwen2_5")
    for name, change in (("config", {"eos_token_id": 1}), ("tokenizer_config", {"eos_token": "<|endoftext|>"})):
        (model / f"{name}.json").write_text(json.dumps(json.loads((model / f"{name}.json").read_text()) | change))
    _, learnt, result = prepared(model, {"messages": CHAT}, tmp_path)
    assert learnt[0] == "Eight cards.<|im_end|>"
    assert prepared_data(tmp_path / "rows.parquet").end_tokens == (0, 1)
    assert "at which this model does not stop" in result.notes[0]


def test_a_template_of_another_tokenizer_is_refused(tmp_path):
    model = add_tokenizer(tmp_path / "model", real_template("llama3"), "qwen")
    with pytest.raises(MsctxError, match="holds no special token of its tokenizer"):
        prepared(model, {"messages": CHAT}, tmp_path)


def test_a_tokenizer_that_transformers_5_saved_and_that_truncates(tmp_path):
    model = add_tokenizer(tmp_path / "model")
    expected = of_transformers(model, CHAT)["input_ids"]
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "chat_template.jinja").write_text(settings.pop("chat_template"))
    settings |= {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<|im_start|>"]}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    cut = {"truncation": {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}}
    (model / "tokenizer.json").write_text(json.dumps(json.loads((model / "tokenizer.json").read_text()) | cut))
    api.prepare(model, write_records(tmp_path / "a.jsonl", [{"messages": CHAT}]), output=tmp_path / "a.parquet")
    assert samples_in(tmp_path / "a.parquet")[0][0] == expected


def test_a_tokenizer_in_python_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = add_tokenizer(tmp_path / "model")
    vocabulary = json.loads((model / "tokenizer.json").read_text())["model"]
    (model / "tokenizer.json").unlink()
    (model / "vocab.json").write_text(json.dumps(vocabulary["vocab"]))
    (model / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in [("#version:", "1"), *vocabulary["merges"]]))
    (model / "own.py").write_text("from transformers import GPT2Tokenizer\nclass Own(GPT2Tokenizer): ...\n")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(MsctxError, match="--trust-remote-code"):
        prepared(model, {"messages": CHAT}, tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "modules")
    _, learnt, _ = prepared(model, {"messages": CHAT[:3]}, tmp_path, trust_remote_code=True)
    assert [text.replace(" <", "<") for text in learnt] == ["Eight cards.<|im_end|>"]
