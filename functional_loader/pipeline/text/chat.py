"""`fl.chat`: a chat's tokens under the model's own template, and which of them are the assistant's.

The tokens are always those of the whole chat, rendered once. To find the assistant's turns in that
text, the chat is rendered again with a unique *marker* around each text of each message. A marker
that is missing shows that the template has dropped something. The others tie each message to its
place, whatever it says and however the template rewrites earlier turns.

What a template writes around a turn is learnt from short renderings of the turn and its neighbours:
a turn begins where the generation prompt ends, and ends where it would end as a chat's last.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Mapping
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.pipeline.failures import Unfit
from functional_loader.pipeline.stages.maps import DatedFunction, no_field

Message: TypeAlias = dict[str, Any]

_MARKER = re.compile(r"q7zk\d+kz7q")  # Letters and digits pass through every filter unchanged.
_GENERATION_BLOCK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_READS_CLOCK = re.compile(r"""strftime_now\(\s*["']([^"']*)["']\s*\)""")
_THINK_TAG = re.compile(r"(</?think>)")
_UNFINISHED_TAG = re.compile(r"<[^<>]*\Z")
_TAG = re.compile(r"\s*<[^<>]*>")
_MEDIA = re.compile(r"(input_)?(image|audio|video)(_url)?")
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"
_QUESTION = {"role": "user", "content": "?"}


def chat(tokenizer: Any, *, drop_reasoning: bool = False, **template_arguments: Any) -> "Chat":
    """A map from `{"messages": ..., "tools": ...}` to `input_ids` and `assistant_masks`.

    The mask is 1 on what the model writes itself: each of the assistant's turns, from the end of
    the generation prompt through the token that ends the turn. If the template has
    `{% generation %}` marks, they decide. A chat fails if the template leaves out any part of it,
    if it has nothing to learn, or if it holds an image, a sound or a video, which only the model's
    processor can turn into tokens.

    Args:
        tokenizer: A tokenizer of transformers, with the model's chat template.
        drop_reasoning: Accept that the template leaves out reasoning, as Qwen3's does for the turns
            before the user's last.
        **template_arguments: For `apply_chat_template`, such as `enable_thinking` or
            `chat_template`. A sample's `chat_template_kwargs` are added to them.

    If the template drops anything but reasoning, as SmolLM2's drops tool calls, give another
    `chat_template` or change the messages. Gemma 4's moves a message's text behind the result of a
    tool that it calls, so such a chat needs a template with generation marks. Fields that are None
    are left out, and JSON text is parsed where the template needs a list or a dict.

    A template that writes the date gets the day on which the run began, which its states remember.
    Called from a function of your own, or in `fl.cache`, it gets the day on which `chat` was
    called. There, state the date, as with `date_string` for Llama 3.2.
    """
    return Chat(tokenizer, drop_reasoning, template_arguments)


class Chat(DatedFunction):
    """The function that `chat` returns."""

    __name__ = "chat"

    def __init__(self, tokenizer: Any, drop_reasoning: bool, arguments: dict[str, Any]) -> None:
        if not hasattr(tokenizer, "apply_chat_template") or not getattr(tokenizer, "is_fast", 0):
            raise PipelineError(
                "chat takes a fast tokenizer of transformers, which tells where each token lies in "
                f"the text, not a {type(tokenizer).__name__}. Use AutoTokenizer.from_pretrained, "
                "or a processor's .tokenizer if the chats hold only text. For chats with images, "
                "call the processor in a map or a collate function."
            )
        templates = arguments.get("chat_template") or tokenizer.chat_template
        if not templates:
            raise PipelineError(
                "chat needs a chat template, and this tokenizer has none. Load the tokenizer of an "
                "instruction-tuned model, or give chat_template=."
            )
        # The day is fixed here, or the tokens would depend on when a worker gets to a chat.
        self.day = date.today() if "strftime_now" in str(templates) else None
        self._tokenizer, self._drop_reasoning = tokenizer, drop_reasoning
        self._arguments = arguments

    def __call__(self, sample: Any) -> dict[str, Array]:
        if isinstance(sample, list):
            sample = {"messages": sample}
        if not isinstance(sample, Mapping) or "messages" not in sample:
            raise no_field("messages", sample)
        arguments = {**self._arguments, **(sample.get("chat_template_kwargs") or {})}
        if tools := _parsed(sample.get("tools") or None, "its tools"):
            arguments["tools"] = tools
        template = _Template(self._tokenizer, arguments, self.day)
        messages = _messages(sample["messages"], template)
        marked = _MarkedChat(messages, template)
        marked.check_nothing_is_dropped(self._drop_reasoning)
        ids, mask = template.by_marks(messages) if template.has_marks else self._by_turns(marked)
        if not (marked.has_answer and mask.any()):
            raise Unfit(
                "the chat has nothing to learn: no message with the role 'assistant' says anything "
                'that the template lets it learn. Filter such chats out, or add .on_error("skip").'
            )
        return {"input_ids": np.array(ids, np.int32), "assistant_masks": mask}

    def _by_turns(self, marked: "_MarkedChat") -> tuple[list[int], Array]:
        """The tokens, and a mask of those that hold any character of the assistant's turns."""
        text, turns = marked.text_and_turns()
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, stops = np.array(encoded["offset_mapping"]).T
        mask = np.zeros(len(starts), np.int8)
        for start, stop in turns:
            mask[stops.searchsorted(start, "right") : starts.searchsorted(stop)] = 1
        return encoded["input_ids"], mask


def _messages(stored: Any, template: "_Template") -> list[Message]:
    """The messages in the form that the template expects."""
    stored = _parsed(stored, "its messages")
    if not isinstance(stored, list | tuple) or not stored:
        raise Unfit(f"its messages must be a list of one or more dicts, not {stored!r:.60}.")
    messages = []
    for number, given in enumerate(stored):
        if not isinstance(given, Mapping) or "role" not in given:
            raise Unfit(
                f"message {number} is {given!r:.60}, which has no role. In a map upstream, make it "
                'a dict such as {"role": "user", "content": text}.'
            )
        # A table gives every message every field, and templates only ask whether a field is there.
        message = {key: value for key, value in given.items() if value is not None and value != []}
        message.setdefault("content", "")
        _check_only_text(message["content"], number)
        if "tool_calls" in message:
            message["tool_calls"] = [_tool_call(call, template) for call in message["tool_calls"]]
        messages.append(message)
    return messages


def _check_only_text(content: Any, number: int) -> None:
    """Refuses media, for which a template writes at most a placeholder, without any error."""
    if not isinstance(content, list | tuple):
        return
    for part in content:
        if not isinstance(part, Mapping):
            continue
        # Some formats name the kind in "type", and others only by a key, as in {"image": path}.
        names = [part.get("type"), *(key for key, value in part.items() if value is not None)]
        for name in names:
            if isinstance(name, str) and _MEDIA.fullmatch(name):
                raise Unfit(
                    f"message {number} has a part of the kind {name!r}, which the model would "
                    "never see, since chat gives only the tokens of text. Call the model's "
                    "processor in place of chat, or remove that part in a map upstream."
                )


def _tool_call(call: Message, template: "_Template") -> Message:
    """Arguments are often stored as JSON text, which most templates would encode a second time."""
    if call.get("function"):
        return {**call, "function": _tool_call(call["function"], template)}
    arguments = call.get("arguments") or {}
    if isinstance(arguments, str) and not template.takes_arguments_as_text:
        arguments = _parsed(arguments, "a tool call's arguments")
    return {**call, "arguments": arguments}


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise Unfit(f"{what} are text that is not JSON: {error}.") from None


class _Template:
    """A tokenizer's chat template, with the arguments for one chat."""

    def __init__(self, tokenizer: Any, arguments: dict[str, Any], day: date | None) -> None:
        source = tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
        if day:
            source = _READS_CLOCK.sub(lambda call: json.dumps(day.strftime(call[1])), source)
        self._tokenizer, self._arguments = tokenizer, {**arguments, "chat_template": source}
        self.has_marks = bool(_GENERATION_BLOCK.search(source))
        self._end_token: str | None = tokenizer.eos_token

    def render(self, messages: list[Message], **changes: Any) -> str:
        arguments = {**self._arguments, **changes}
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments))

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Whether it writes a tool call's arguments as they are, if they are JSON text."""
        function = {"name": "f", "arguments": '{"a": 1}'}
        call = {"type": "function", "id": "123456789", "function": function}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            return function["arguments"] in self.render([_QUESTION, answer])
        except Exception:  # A template that needs a dict may fail in any way.
            return False

    @cached_property
    def after_question(self) -> str:
        """What it writes after a user's message that ends a chat."""
        return self.render([_QUESTION]).rpartition(_QUESTION["content"])[2]

    @cached_property
    def header(self) -> str:
        """The generation prompt that it adds after a user's message."""
        prompt = self.render([_QUESTION], add_generation_prompt=True)
        return prompt.removeprefix(self.render([_QUESTION]))

    def through_end_token(self, closing: str) -> str:
        """What it writes after a chat's last answer, without what follows that turn's end."""
        if self._end_token and self._end_token in closing:
            return closing[: closing.rindex(self._end_token) + len(self._end_token)]
        # Some templates end every chat with a generation prompt, whoever spoke last.
        first_tag = _TAG.match(self.after_question)
        if first_tag and closing.endswith(self.after_question):
            return closing.removesuffix(self.after_question) + first_tag[0]
        return closing

    def drops_tools(self) -> bool:
        if not self._arguments.get("tools"):
            return False
        return self.render([_QUESTION]) == self.render([_QUESTION], tools=None)

    def by_marks(self, messages: list[Message]) -> tuple[list[int], Array]:
        """The tokens, and a mask of those in the template's `{% generation %}` blocks."""
        encoded = self._tokenizer.apply_chat_template(
            messages, return_dict=True, return_assistant_tokens_mask=True, **self._arguments
        )
        return encoded["input_ids"], np.array(encoded["assistant_masks"], np.int8)


class _Owner(NamedTuple):
    """What a marker stands beside."""

    message: int
    what: str


class _MarkedChat:
    """A chat with markers around its texts, and the template's rendering of that."""

    def __init__(self, messages: list[Message], template: _Template) -> None:
        self._plain, self._template = messages, template
        self._owners: dict[str, _Owner] = {}
        self.has_answer = False
        """Whether the assistant says anything, or calls a tool."""
        self._messages = [self._marked(message, n) for n, message in enumerate(messages)]
        self._text = template.render(self._messages)
        self._ends: dict[str, int] = {}  # Where each marker first ends in the text.
        for found in _MARKER.finditer(self._text):
            self._ends.setdefault(found[0], found.end())

    # Placing markers

    def _marked(self, message: Message, number: int) -> Message:
        marked, count = dict(message), len(self._owners)
        is_answer = message["role"] == "assistant"
        thoughts: dict[str, str] = {}  # Some servers store one thought under two names.
        for field in _REASONING_FIELDS:
            thought = message.get(field)
            if isinstance(thought, str):
                if thought not in thoughts:
                    thoughts[thought] = self._around(thought, _Owner(number, "reasoning"))
                marked[field] = thoughts[thought]
        marked["content"] = self._marked_content(message["content"], number, is_answer)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._marked_call(c, number) for c in message["tool_calls"]]
        if len(self._owners) > count:
            self.has_answer |= is_answer
        elif isinstance(message["content"], str):  # An empty turn has a place too.
            marked["content"] += self._marker(_Owner(number, "content"))
        return marked

    def _marked_content(self, content: Any, number: int, is_answer: bool) -> Any:
        if isinstance(content, list):
            return [self._marked_part(part, number, is_answer) for part in content]
        if not isinstance(content, str):
            return content
        if not is_answer:
            return self._around(content, _Owner(number, "content"))
        # Templates cut an answer at these tags, so the markers go between them.
        reasoning, tag, answer = content.rpartition("</think>")
        marked = ""
        for text, what in (reasoning + tag, "reasoning"), (answer, "content"):
            for part in _THINK_TAG.split(text):
                is_tag = _THINK_TAG.fullmatch(part)
                marked += part if is_tag else self._around(part, _Owner(number, what))
        return marked

    def _marked_part(self, part: Any, number: int, is_answer: bool) -> Any:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            return part
        return {**part, "text": self._marked_content(part["text"], number, is_answer)}

    def _marked_call(self, call: Message, number: int) -> Message:
        if call.get("function"):
            return {**call, "function": self._marked_call(call["function"], number)}
        if not isinstance(call.get("name"), str):
            raise Unfit(f"a tool call of message {number} has no name: {call!r:.60}.")
        return {**call, "name": self._around(call["name"], _Owner(number, "tool call"))}

    def _around(self, text: str, owner: _Owner) -> str:
        """The text between two markers. White space stays outside, since templates trim it."""
        core = text.strip()
        if not core:
            return text
        return text.replace(core, self._marker(owner) + core + self._marker(owner), 1)

    def _marker(self, owner: _Owner) -> str:
        marker = f"q7zk{len(self._owners)}kz7q"
        self._owners[marker] = owner
        return marker

    # Reading them

    def check_nothing_is_dropped(self, drop_reasoning: bool) -> None:
        for marker, (number, what) in self._owners.items():
            if marker in self._ends or (drop_reasoning and what == "reasoning"):
                continue
            advice = "Give a chat_template= that keeps it, or change the message in a map upstream."
            if what == "reasoning":
                advice = (
                    "To learn the answer without it, pass drop_reasoning=True. To learn it, give a "
                    "chat_template= that keeps it or, if only earlier turns lose it, make a chat "
                    "for each of the user's turns."
                )
            role = self._plain[number]["role"]
            raise Unfit(f"the template drops the {what} of message {number} ({role}). {advice}")
        if self._template.drops_tools():
            raise Unfit(
                "the template drops the chat's tools. Give a chat_template= that shows them, or "
                "remove them in a map upstream."
            )

    def text_and_turns(self) -> tuple[str, list[tuple[int, int]]]:
        """The chat's text without markers, and where each turn of the assistant lies in it."""
        edges: list[int] = []
        context = 0
        for number, message in enumerate(self._messages):
            if message["role"] == "assistant":
                edges += self._start(number, context), self._stop(number)
            if message["role"] in ("user", "assistant"):
                context = number
        text = self._template.render(self._plain)
        if _MARKER.sub("", self._text) != text or edges != sorted(edges):
            raise _cannot_follow()
        for marker, end in self._ends.items():
            is_in_a_turn = bisect_left(edges, end) % 2
            if is_in_a_turn and self._plain[self._owners[marker].message]["role"] != "assistant":
                raise _cannot_follow()  # As where a tool's result comes before the caller's text.
        plain_edges, at, plain_at = [], 0, 0
        for edge in edges:
            plain_at += len(_MARKER.sub("", self._text[at:edge]))
            plain_edges.append(plain_at)
            at = edge
        return text, list(zip(plain_edges[::2], plain_edges[1::2], strict=True))

    def _start(self, number: int, context: int) -> int:
        """Where a turn begins. `context` is the last message of the user or assistant before it."""
        if not number:
            return self._start_of_first()
        before = self._messages[context:number]
        if before[0]["role"] == "assistant":
            before.insert(0, _QUESTION)
        at, prompt = self._tail(self._template.render(before, add_generation_prompt=True))
        at += self._shared(at, prompt)
        # After a tool's result, some templates write a header although they prompt with none.
        if before[-1]["role"] != "user" and self._text.startswith(self._template.header, at):
            at += len(self._template.header)
        return at

    def _start_of_first(self) -> int:
        """Where the turn begins in a chat that the assistant opens, with no message before it."""
        header = self._template.header
        at = self._text.rfind(header, 0, min(self._ends.values(), default=0))
        if not header or at < 0:
            raise _cannot_follow()
        return at + len(header)

    def _stop(self, number: int) -> int:
        """Where a turn ends: after its end token, and before the white space that follows that."""
        at, closing = self._tail(self._template.render([_QUESTION, self._messages[number]]))
        closing = self._template.through_end_token(closing)
        shared = closing[: self._shared(at, closing)]
        if closing.strip() and not shared.strip():
            # Some templates close a chat's last turn with another token than the earlier ones.
            own = _TAG.match(self._text, at)
            if not own:
                raise _cannot_follow()
            return own.end()
        return at + len(shared.rstrip() or shared)

    def _tail(self, rendered: str) -> tuple[int, str]:
        """For a short rendering's last marker: its end in the chat's text, and what follows it."""
        firsts: dict[str, int] = {}
        for found in _MARKER.finditer(rendered):
            if found[0] in self._ends:
                firsts.setdefault(found[0], found.end())
        if not firsts:
            raise _cannot_follow()
        marker, end = firsts.popitem()
        return self._ends[marker], rendered[end:]

    def _shared(self, at: int, expected: str) -> int:
        """How many characters of `expected` the chat's text has from `at` on, in whole tags."""
        if self._text.startswith(expected, at):
            return len(expected)
        count = 0
        while self._text.startswith(expected[count], at + count):
            count += 1
        return len(_UNFINISHED_TAG.sub("", expected[:count]))


def _cannot_follow() -> Unfit:
    return Unfit(
        "the assistant's turns cannot be found, since the template rewrites or reorders this "
        "chat's messages. Give a chat_template= that has each turn of the assistant between "
        "{% generation %} and {% endgeneration %}."
    )
