import copy
import datetime
import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import chosen, epoch, first

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SPECIAL = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|end|>", "<end_of_turn>"]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": "é"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": "é"}}\n</tool_call><|im_end|>'
LLAMA_CALL = '{"name": "add", "parameters": {"a": 1, "b": "é"}}<|eot_id|>'


def user(content):
    return {"role": "user", "content": content}


def assistant(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


ECHO = [{"role": "system", "content": "yes"}, user("yes"), assistant("yes")]
ECHO += [user("assistant\nyes 🙂"), assistant("yes 🙂")]
USING_TOOLS = [user("1+1?"), assistant(tool_calls=[CALL]), {"role": "tool", "content": "2"}]
USING_TOOLS += [assistant("2")]


@pytest.fixture(scope="module")
def with_template(smollm):
    """SmolLM2's tokenizer under another model's template."""
    tokenizer = copy.deepcopy(smollm)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)

    def change(name):
        tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
        return tokenizer

    return change


def learnt(tokenizer, messages, tools=None, **options):
    """The text of each run of tokens that is learnt."""
    found = first(
        fl.source([{"messages": messages, "tools": tools}]).map(fl.chat(tokenizer, **options))
    )
    edges = np.flatnonzero(np.diff(found["assistant_masks"], prepend=0, append=0))
    return [tokenizer.decode(found["input_ids"][a:b]) for a, b in edges.reshape(-1, 2)]


def test_the_tokens_are_the_templates_own_and_only_the_answers_are_learnt(smollm):
    found = fl.chat(smollm)({"messages": ECHO})
    assert found["input_ids"].tolist() == smollm.apply_chat_template(ECHO)["input_ids"]
    assert learnt(smollm, ECHO) == ["yes<|im_end|>", "yes 🙂<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "end", "thought"),
    [
        ("qwen2_5", "<|im_end|>", ""),
        ("qwen3", "<|im_end|>", EMPTY_THOUGHT),
        ("llama3", "<|eot_id|>", ""),
        ("llama3_1", "<|eot_id|>", ""),
        ("llama3_1_v2", "<|eot_id|>", ""),  # It ends every chat with a generation prompt.
        ("llama3_2", "<|eot_id|>", ""),
        ("gemma3", "<end_of_turn>", ""),
    ],
)
def test_an_answer_is_learnt_once_though_the_user_said_it_too(with_template, name, end, thought):
    assert learnt(with_template(name), ECHO) == [f"yes{end}", f"{thought}yes 🙂{end}"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2_5", [QWEN_CALL, "2<|im_end|>"]),
        ("qwen3", [QWEN_CALL, f"{EMPTY_THOUGHT}2<|im_end|>"]),
        ("llama3_1", [LLAMA_CALL, "2<|eot_id|>"]),
        ("llama3_2", [LLAMA_CALL, "2<|eot_id|>"]),
    ],
)
def test_tool_calls_are_learnt_and_their_results_are_not(with_template, name, expected):
    tokenizer = with_template(name)
    assert learnt(tokenizer, USING_TOOLS, TOOLS) == expected
    # As a table stores them: every field in every message, and JSON as text.
    stored = [{"tool_calls": None, **message} for message in copy.deepcopy(USING_TOOLS)]
    stored[1]["content"] = None
    stored[1]["tool_calls"][0]["function"]["arguments"] = '{"a": 1, "b": "é"}'
    assert learnt(tokenizer, stored, json.dumps(TOOLS)) == expected


def test_arguments_stay_text_for_a_template_that_needs_text(with_template):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a":1}'}}
    (turn,) = learnt(with_template("deepseekv3"), [user("1+1?"), assistant(tool_calls=[call])])
    assert '{"a":1}' in turn


@pytest.mark.parametrize("inline", [False, True])
def test_reasoning_that_qwen_drops_is_an_error_unless_it_is_allowed(with_template, inline):
    def answer(thought, text):
        if inline:
            return assistant(f"<think>\n{thought}\n</think>\n\n{text}")
        return assistant(text, reasoning_content=thought, reasoning=thought)

    messages = [user("a"), answer("first", "b"), user("c"), answer("second", "d")]
    turns = ["<think>\nfirst\n</think>\n\nb<|im_end|>", "<think>\nsecond\n</think>\n\nd<|im_end|>"]
    qwen = with_template("qwen3")
    with pytest.raises(fl.SampleError, match=r"drops the reasoning of message 1.*drop_reasoning"):
        learnt(qwen, messages)
    assert learnt(qwen, messages, drop_reasoning=True) == ["b<|im_end|>", turns[1]]
    assert learnt(qwen, messages[:2]) == turns[:1]
    keeping = (TEMPLATES / "qwen3_training.jinja").read_text()
    assert learnt(qwen, messages, chat_template=keeping) == [f"{turn}\n" for turn in turns]


def test_what_the_generation_prompt_holds_is_not_learnt(with_template):
    assert learnt(with_template("qwen3"), ECHO[:3], enable_thinking=False) == ["yes<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "messages", "tools", "dropped"),
    [
        ("smollm2", USING_TOOLS, None, "tool call of message 1"),
        ("smollm2_training", USING_TOOLS, None, "tool call of message 1"),
        ("smollm2", ECHO, TOOLS, "chat's tools"),
        (
            "llama3_1",
            [user("a"), assistant("Wait.", tool_calls=[CALL])],
            None,
            "content of message 1",
        ),
        (
            "qwen3",
            [{"role": "human", "content": "a"}, assistant("b")],
            None,
            "content of message 0",
        ),
        (
            "qwen3",
            [user([{"type": "text", "text": "a"}]), assistant("b")],
            None,
            "content of message 0",
        ),
    ],
)
def test_a_template_that_drops_part_of_a_chat_fails(with_template, name, messages, tools, dropped):
    with pytest.raises(fl.SampleError, match=f"record 0.*drops the {dropped}"):
        learnt(with_template(name), messages, tools)


@pytest.fixture
def earlier_chat(with_template, monkeypatch):
    """A map under a template that writes the date, made on 3 February 2001."""

    class Earlier(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date(2001, 2, 3)

    with monkeypatch.context() as patch:
        patch.setattr("functional_loader.pipeline.text.chat.date", Earlier)
        return fl.chat(with_template("llama3_2"))


def test_a_template_writes_the_day_on_which_the_map_was_made(earlier_chat, with_template):
    text = with_template("llama3_2").decode(earlier_chat(ECHO)["input_ids"])
    assert "Today Date: 03 Feb 2001" in text


def mixed_and_packed(chats):
    return fl.mix({"a": chats, "b": chats}, {"a": 1, "b": 1}).pack(256)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("arrange", [fl.Pipeline.shuffle, mixed_and_packed])
def test_a_resume_on_a_later_day_has_the_runs_date(earlier_chat, with_template, arrange, workers):
    llama = with_template("llama3_2")
    chats = fl.source([{"messages": ECHO}] * 8)
    then, now = (arrange(chats.map(chat)) for chat in (earlier_chat, fl.chat(llama)))
    state = fl.State.from_dict(then.step(then.init())[1].to_dict())
    with fl.Loader(now, workers=workers) as loader:
        resumed, fresh = (loader.step(each)[0]["input_ids"] for each in (state, now.init()))
    assert resumed.tolist() == then.step(state)[0]["input_ids"].tolist()
    assert "03 Feb 2001" in llama.decode(resumed) and "2001" not in llama.decode(fresh)


def test_a_stored_day_is_written_and_a_corrupt_one_is_refused(with_template):
    llama = with_template("llama3_2")
    pipeline = fl.source([{"messages": ECHO}]).map(fl.chat(llama))
    sample, _ = pipeline.step(fl.State(0, carry=(("=day", (730_120,)),)))
    assert "Today Date: 01 Jan 2000" in llama.decode(sample["input_ids"])
    with pytest.raises(fl.StateError, match="no day with the number"):
        pipeline.step(fl.State(0, carry=(("=day", (2**40,)),)))


def test_a_template_with_no_date_adds_nothing_to_the_state(smollm):
    assert chosen(fl.source([{"messages": ECHO}]).map(fl.chat(smollm))) == {}


def test_unusual_orders_of_turns_and_empty_ones(smollm):
    messages = [assistant("a"), assistant(" b "), user(""), assistant(""), user("c")]
    assert learnt(smollm, messages) == ["a<|im_end|>", " b <|im_end|>", "<|im_end|>"]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([user("a")], "nothing to learn"),
        ([user("a"), assistant(" ")], "nothing to learn"),
        ([user("a"), {"role": "gpt", "content": "b"}], "nothing to learn"),
        ([{"from": "human", "value": "a"}], "has no role"),
        ([], "one or more"),
    ],
)
def test_a_chat_that_teaches_nothing_is_named_and_can_be_skipped(smollm, messages, message):
    chats = fl.source([{"messages": ECHO}, {"messages": messages}]).map(fl.chat(smollm))
    with pytest.raises(fl.SampleError, match=f"record 1.*{message}"):
        epoch(chats)
    assert len(epoch(chats.on_error("skip"))) == 1


PARTS_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ part.text or '<media>' }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image"},
        {"type": "image_url", "image_url": {"url": "a.jpg"}},
        {"type": "input_audio"},
        {"video": "a.mp4"},
    ],
)
def test_a_chat_with_media_is_refused_and_works_without_that_part(smollm, part):
    text = {"type": "text", "text": "a", "image": None}  # As a table stores it.
    with pytest.raises(fl.SampleError, match=r"record 0.*message 0.*processor"):
        learnt(smollm, [user([part, text]), assistant([text])], chat_template=PARTS_TEMPLATE)
    found = learnt(smollm, [user([text]), assistant([text])], chat_template=PARTS_TEMPLATE)
    assert found == ["a<|im_end|>"]


def test_a_template_that_cannot_be_followed_is_refused(smollm, gpt2):
    counting = "{% for m in messages %}{{ m.content | length }}:{{ m.content }};{% endfor %}"
    with pytest.raises(fl.SampleError, match=r"cannot be found.*generation"):
        learnt(smollm, ECHO, chat_template=counting)
    with pytest.raises(fl.PipelineError, match="chat_template="):
        fl.chat(gpt2)


def test_a_long_chat_renders_each_message_a_few_times(smollm, monkeypatch):
    rendered, apply = [], smollm.apply_chat_template
    monkeypatch.setattr(
        smollm,
        "apply_chat_template",
        lambda m, **options: rendered.extend(m) or apply(m, **options),
    )
    assert len(learnt(smollm, ECHO[1:3] * 100)) == 100
    assert len(rendered) <= 5 * 200


def test_packed_chats_resume_on_other_ranks_with_only_answers_as_labels(smollm):
    chats = [{"messages": [user(f"Echo {n}"), assistant(str(n))]} for n in range(60)]
    rows = fl.source(chats).shuffle().map(fl.chat(smollm)).pack(100).batch(4, "drop")
    whole = rows.map(fl.causal_lm)
    with fl.Loader(whole, 1) as loader:
        _, state = loader.step(whole.init(0))
        labels = loader.step(state)[0]["labels"]
    halves = [rows.shard(rank, 2).map(fl.causal_lm).step(state)[0]["labels"] for rank in range(2)]
    np.testing.assert_array_equal(np.concatenate(halves), labels)
    answers = smollm.decode(labels[labels >= 0]).split("<|im_end|>")
    assert len(answers) == 9 and all(answer.isdigit() for answer in answers[:-1])


def test_a_header_that_follows_a_tools_result_is_not_learnt(with_template):
    call, answer = learnt(with_template("diffusion_gemma"), USING_TOOLS, TOOLS)
    assert call.startswith("<|tool_call>") and answer == "2<turn|>"


def test_a_tools_result_inside_the_assistants_turn_is_refused(with_template):
    messages = [user("1+1?"), assistant("Wait.", tool_calls=[CALL])]
    messages += [{"role": "tool", "content": "two"}, assistant("2")]
    gemma = with_template("gemma4")
    with pytest.raises(fl.SampleError, match=r"reorders this chat.*generation"):
        learnt(gemma, messages, TOOLS)
    marked = (TEMPLATES / "gemma4_training.jinja").read_text()
    turns = "".join(learnt(gemma, messages, TOOLS, chat_template=marked))
    assert "Wait." in turns and "two" not in turns
