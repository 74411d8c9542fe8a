"""Reads a file of chats in any common layout, and gives each chat the same form.

A reader pops the fields that it uses. Whatever is left is refused by name, since it could change
what the chat means.
"""

import dataclasses
import json
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

Fields = dict[str, Any]  # A JSON object.

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
# These say where a chat came from, and not what to learn from it.
METADATA = {"id", "idx", "uuid", "prompt_id", "source", "dataset", "category", "language", "model"}
VARIABLES = "chat_template_kwargs"
ALPACA_PROMPTS = "Below is an instruction", "### Instruction"
BLANK = re.compile(r"[\s\ufeff]*")  # Files that were joined have a byte-order mark each.


@dataclasses.dataclass(frozen=True)
class Chat:
    """A chat as `transformers` takes it.

    Attributes:
        place: Its file and line, for errors.
        answers: The indices of the messages to learn.
        variables: Its `chat_template_kwargs`.
    """

    place: str
    messages: list[Fields]
    tools: list[Fields] | None
    answers: list[int]
    variables: Fields


def read(path: str, ignored: Collection[str] = ()) -> list[Chat]:
    """Reads a JSONL file or a JSON array. Fields with the `ignored` names are dropped."""
    try:
        text = Path(path).expanduser().read_text("utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        sys.exit(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.")
    chats = []
    for place, record in _records(path, text):
        try:
            chats.append(_chat(place, record, ignored))
        except ValueError as error:
            sys.exit(f"{place}: {error}")
    return chats


def _records(path: str, text: str) -> Iterator[tuple[str, Any]]:
    """Yields each JSON value in `text` with its place. An array's items are yielded one by one."""
    decoder, line, start, end = json.JSONDecoder(object_pairs_hook=_unique), 1, 0, 0
    while (following := BLANK.match(text, end).end()) < len(text):
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError as error:
            sys.exit(f"{path}, line {line}: not JSON ({error}). Give JSONL, or a JSON array.")
        if isinstance(value, list):
            yield from ((f"{path}, chat {i}", record) for i, record in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _unique(pairs: list[tuple[str, Any]]) -> Fields:
    if len(fields := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f'an object has "{max(names, key=names.count)}" twice')
    return fields


def _chat(place: str, record: Any, ignored: Collection[str]) -> Chat:
    if re.search("[\ud800-\udfff]", json.dumps(record, ensure_ascii=False)):
        raise ValueError("it has half a surrogate pair, which is no character. Remove that.")
    fields = _fields(record, ignored)
    messages = []
    for number, turn in enumerate(_turns(fields), 1):
        try:
            is_context = _fields(turn).get("weight") == 0  # --ignore-fields cannot drop this.
            messages.append(
                _message(_fields(turn, ignored) | ({"weight": 0} if is_context else {}))
            )
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    if system := _text(fields.pop("system", ""), "system"):
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system, "weight": 0})
        elif messages[0]["content"] != system:
            raise ValueError('it has both "system" and a system message. Keep one.')
    tools = _tools(fields.pop("tools", None) or fields.pop("functions", None) or [])
    variables = _fields(_decoded(fields.pop(VARIABLES, None) or {}, f'"{VARIABLES}"'))
    if (label := fields.pop("label", True)) is not True and label is not False:
        raise ValueError(
            f'"label" is {_show(label)}. Write true, or false for a bad answer. If it means '
            "something else, pass --ignore-fields label."
        )
    # Some files repeat a prompt in a field of its own, which is harmless.
    prompts = [x["content"] for x in messages if x["role"] != "assistant"]
    _refuse_rest({k: x for k, x in fields.items() if k not in METADATA and x not in prompts})

    roles = [message["role"] for message in messages]
    if "assistant" not in roles or roles[0] == "assistant":
        raise ValueError('a chat needs a prompt first, and then a message from the "assistant".')
    answers = [i for i, message in enumerate(messages) if message.pop("weight") and label]
    return Chat(place, messages, tools or None, answers, variables)


def _turns(fields: Fields) -> list[Any]:
    """Pops the messages from a chat of any layout, and leaves each as it was written."""
    for name in ("messages", "conversations", "conversation"):
        if isinstance(fields.get(name), list):
            return fields.pop(name)
    if {"prompt", "completion"} <= fields.keys():
        prompt, completion = fields.pop("prompt"), fields.pop("completion")
        # Answers within the prompt are only context.
        context = [_fields(turn) | {"weight": 0} for turn in _as_turns(prompt, "user")]
        return context + _as_turns(completion, "assistant")
    if {"instruction", "output"} <= fields.keys():
        asked = [_text(fields.pop(name, ""), name) for name in ("instruction", "input")]
        history, output = fields.pop("history", []), _text(fields.pop("output"), "output")
        if not isinstance(history, list) or any(
            type(x) is not list or len(x) != 2 for x in history
        ):
            raise ValueError(f'"history" is {_show(history)}. Write [[prompt, answer], ...].')
        text = str(fields.get("text"))
        if text.startswith(ALPACA_PROMPTS) and text.endswith(
            output
        ):  # It repeats the other fields.
            del fields["text"]
        pairs = [*history, ["\n\n".join(filter(None, asked)), output]]
        return [
            {"role": role, "content": content}
            for pair in pairs
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    raise ValueError(
        f'no known layout has the fields {_show([*fields])}. Give a list of "messages" or '
        '"conversations", an "instruction" and an "output", or a "prompt" and a "completion".'
    )


def _as_turns(value: Any, role: str) -> list[Any]:
    """A prompt or a completion is a list of messages, or one message's content."""
    is_messages = isinstance(value, list) and not any("type" in _fields(x) for x in value)
    return value if is_messages else [{"role": role, "content": value}]


def _message(fields: Fields) -> Fields:
    """Converts a message for `transformers`, and adds a "weight" that says whether to learn it."""
    written = fields.pop("role", None) or fields.pop("from", None)
    if (name := str(written).strip().lower()) not in ROLES:
        raise ValueError(f"the role is {_show(written)}. Use system, user, assistant or tool.")
    message: Fields = {"role": ROLES[name]}
    content = fields.pop("content" if "content" in fields else "value", None)
    if is_answer := message["role"] == "assistant":
        calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
        if name == "function_call" and not calls:  # ShareGPT has the call in place of the text.
            calls, content = content, ""
        if calls:
            calls = _decoded(calls, "a tool call")
            message["tool_calls"] = [*map(_call, calls if isinstance(calls, list) else [calls])]
            content = content or ""
        for alias in ("reasoning_content", "reasoning", "thinking"):
            if "reasoning_content" not in message and fields.get(alias):
                message["reasoning_content"] = _text(fields.pop(alias), alias)
    message["content"] = _text(content, "content")
    message |= {k: _text(fields.pop(k), k) for k in ("name", "tool_call_id") if fields.get(k)}
    if (weight := fields.pop("weight", 1)) not in (0, 1):
        raise ValueError(f'"weight" is {_show(weight)}. Write 1 to learn an answer, or 0 not to.')
    _refuse_rest(fields)
    return message | {"weight": is_answer and weight}


def _text(value: Any, name: str) -> str:
    """Accepts a string, or joins a list of text parts."""
    match value:
        case str():
            return value
        case list():
            return "".join(map(_part, value))
    raise ValueError(f'"{name}" is {_show(value)}. Give a string, or a list of text parts.')


def _part(part: Any) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text), **rest} | {
            "type": "text",
            "value": str(text),
            **rest,
        }:
            _refuse_rest(rest, can_ignore=False)
            return text
    raise ValueError(f'it has the part {_show(part)}. Give only {{"type": "text", "text": "..."}}.')


def _call(call: Any) -> Fields:
    """Templates expect the arguments as an object, where OpenAI's files have a string."""
    outer = call if isinstance(call, dict) and "function" in call else {"function": call}
    match outer["function"]:
        case {"name": str(name), **rest}:
            arguments = _decoded(rest.pop("arguments", None) or {}, '"arguments"')
            _refuse_rest({k: x for k, x in rest.items() if k != "id"}, can_ignore=False)
            function = {"name": name, "arguments": arguments}
            return {"type": "function"} | outer | {"function": function}
    raise ValueError(f'it has the tool call {_show(call)}. Give a "name" and "arguments".')


def _tools(value: Any) -> list[Fields]:
    tools = _decoded(value, '"tools"')
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f'"tools" is {_show(value)}. Give a list of JSON schemas.')
    return [x if "function" in x else {"type": "function", "function": x} for x in tools]


def _decoded(value: Any, what: str) -> Any:
    """Many files keep JSON within a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is {_show(value)}, not JSON ({error.msg}). Mend it.") from None


def _fields(value: Any, ignored: Collection[str] = ()) -> Fields:
    """Copies an object without its nulls, which an exported table has for missing columns."""
    if not isinstance(value, dict):
        raise ValueError(f"{_show(value)} is not a JSON object. Write it as one, in braces.")
    return {name: x for name, x in value.items() if x is not None and name not in ignored}


def _refuse_rest(fields: Fields, can_ignore: bool = True) -> None:
    if names := [name for name, x in fields.items() if x not in (None, "", [], {})]:
        flag = f", or pass --ignore-fields {','.join(names)} to train without" * can_ignore
        raise ValueError(f"{', '.join(map(_show, names))} cannot be used. Remove that{flag}.")


def _show(value: Any) -> str:
    return f"{json.dumps(value, ensure_ascii=False):.80}"
