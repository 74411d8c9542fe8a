"""Turns a chat into tokens with the model's own template, and marks those of the answers.

An answer is what the template adds to the prompt that `transformers` would generate from. So the
template need not mark anything itself.
"""

import dataclasses
import datetime
import inspect
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from transformers import AutoTokenizer

from finetuner.layouts import VARIABLES, Chat, Fields

REMEDY = "Choose another model, or put another chat_template.jinja in a copy of its folder."


class Sequence(NamedTuple):
    tokens: np.ndarray
    is_answer: np.ndarray  # For each token, whether it is in an answer or ends one.


class Renderer:
    """A model's tokenizer and chat template. A template that shows the date is given `now`.

    The template gets `variables`, unless a chat has its own values for them.
    """

    def __init__(
        self, folder: Path, now: datetime.datetime, variables: Fields | None = None
    ) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain exceptions.
            sys.exit(f"Cannot load the tokenizer in {folder}: {error}. Download it again.")
        match self.tokenizer.chat_template:
            case str(template):
                self.tokenizer.chat_template = _at_time(template, now)
            case dict(named):
                self.tokenizer.chat_template = {k: _at_time(x, now) for k, x in named.items()}
            case _:
                sys.exit(f"{folder} has no chat template. {REMEDY}")
        added = self.tokenizer.added_tokens_decoder.values()
        controls = [token.content for token in added if token.special and token.content[1:]]
        self.control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self.variables = variables or {}
        taken = {"messages", *inspect.signature(self.tokenizer.apply_chat_template).parameters}
        self.settings = {*re.findall(r"\w+", str(self.tokenizer.chat_template))} - taken

    def __call__(self, chat: Chat) -> list[Sequence]:
        """Returns sequences that mark each answer once, after the prompt it is generated from.

        One is enough for most templates. Qwen3's drops the thinking of earlier turns, so an
        earlier answer is not in the whole chat as it was generated, and gets its own sequence.
        """
        if not chat.answers:
            return []
        try:
            chat = dataclasses.replace(chat, variables=self.variables | chat.variables)
            self._require_read(chat.variables)
            chat = self._with_one_end(chat)
            self._require_all_shown(chat)
            return self._sequences(*self._with_quotes_broken(chat))
        except ValueError as error:
            sys.exit(f"{chat.place}: {error}")

    def ends(self, chats: list[list[Sequence]]) -> list[int]:
        """The control tokens with which the model is taught to end an answer."""
        last, added = set(), self.tokenizer.added_tokens_decoder
        for tokens, is_answer in (sequence for chat in chats for sequence in chat):
            last.update(tokens[is_answer & ~np.append(is_answer[1:], False)].tolist())
        return [i for i, token in added.items() if token.special and i in last]

    def _require_read(self, variables: Fields) -> None:
        for name in variables:
            if name not in self.settings:
                raise ValueError(
                    f'the chat template has no setting "{name}". Remove it from {VARIABLES}.'
                )

    def _with_one_end(self, chat: Chat) -> Chat:
        """Drops an end token that was appended to an answer, since the template adds its own."""
        messages = list(chat.messages)
        for i, message in enumerate(chat.messages):
            text = message["content"].rstrip()
            last = ["", *self.control.findall(text)][-1]
            if message["role"] == "assistant" and last and text.endswith(last):
                bare = message | {"content": text.removesuffix(last)}
                shown = self._render(dataclasses.replace(chat, messages=[*messages[:i], bare]))
                if last == self.tokenizer.eos_token or shown.rstrip().endswith(last):
                    messages[i] = bare
        return dataclasses.replace(chat, messages=messages)

    def _sequences(self, chat: Chat, gap: str) -> list[Sequence]:
        def unmarked(text: str) -> Sequence:
            tokens = self._encode(text, gap)
            return Sequence(np.array(tokens, np.int32), np.zeros(len(tokens), bool))

        def tokens_in(start: str, sequence: Sequence) -> int:
            # Its last token may merge with the text that follows, and is then not counted.
            own = self._encode(start, gap)[: len(sequence.tokens)]
            return int(np.cumprod(own == sequence.tokens[: len(own)]).sum())

        whole = self._render(chat)
        by_text = {whole: unmarked(whole)}
        for i in reversed(chat.answers):
            prompt, answered = self._render(chat, i, prompts=True), self._render(chat, i + 1)
            if not answered.startswith(prompt):
                raise ValueError(
                    f"the chat template writes the prompt of message {i + 1} in another way once "
                    f"it is answered, so the answer cannot be found. {REMEDY}"
                )
            answered = answered.rstrip()  # Generation stops at the token that ends the turn.
            if (text := next((x for x in by_text if x.startswith(answered)), None)) is None:
                by_text[text := answered] = unmarked(answered)
            sequence = by_text[text]
            sequence.is_answer[tokens_in(prompt, sequence) : tokens_in(answered, sequence)] = True
        return [sequence for sequence in reversed(by_text.values()) if sequence.is_answer.any()]

    def _render(self, chat: Chat, end: int | None = None, prompts: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                chat.messages[:end],
                chat.tools,
                add_generation_prompt=prompts,
                tokenize=False,
                **chat.variables,
            )
        except jinja2.TemplateSyntaxError as error:
            sys.exit(f"The model's chat template is not valid Jinja: {error} {REMEDY}")
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses it: {error}") from None

    def _require_all_shown(self, chat: Chat) -> None:
        """Refuses a chat with a field that the template silently skips.

        A field is skipped if changing it leaves the rendered text the same.
        """

        def require(what: str, end: int | None, **changes: Any) -> None:
            if self._render(chat, end) == self._render(dataclasses.replace(chat, **changes), end):
                raise ValueError(
                    f"the chat template leaves out {what}. Remove that, or choose a model whose "
                    "template shows it."
                )

        if chat.tools:
            require('"tools"', None, tools=None)
        for i, message in enumerate(chat.messages[: chat.answers[-1] + 1]):
            # Up to the next answer, as a template may drop thinking after that by design.
            end = [x["role"] for x in chat.messages].index("assistant", i) + 1
            identifiers = ("tool_call_id", "name") if message["role"] == "tool" else ()
            for name, value in message.items():
                if value and name not in ("role", *identifiers):
                    other = message | {name: value + "?" if isinstance(value, str) else None}
                    messages = [*chat.messages[:i], other, *chat.messages[i + 1 :]]
                    require(f'the "{name}" of message {i + 1}', end, messages=messages)
        # Qwen3's template cuts an answer at its thinking tags, and keeps only some of the parts.
        for i in chat.answers:
            written, shown = chat.messages[i]["content"], self._render(chat, i + 1)
            if "".join(written.split()) not in "".join(shown.split()):
                raise ValueError(
                    f"the chat template leaves out or changes a part of message {i + 1}. If it "
                    "has <think> tags, keep one pair, at its start. Or choose another model."
                )

    def _with_quotes_broken(self, chat: Chat) -> tuple[Chat, str]:
        """A quoted control token, such as `<|im_end|>`, must not end its turn.

        So it gets a gap after its first character, which no token may span. The gap is a
        character that the chat does not have. Unlike `transformers`' `sanitize_control_tokens`,
        this also covers the keys of tools and of their arguments.
        """
        written = json.dumps([chat.messages, chat.tools], ensure_ascii=False)
        gap = next(c for c in map(chr, range(0x1D000, sys.maxunicode)) if c not in written)
        broken = self.control.sub(lambda quote: quote[0][0] + gap + quote[0][1:], written)
        if broken == written:
            return chat, gap
        messages, tools = json.loads(broken)
        safe = dataclasses.replace(chat, messages=messages, tools=tools)
        if self._render(safe).replace(gap, "") != self._render(chat):
            quote = self.control.search(written)[0]
            raise ValueError(f"the chat template cannot keep {quote} as text. Remove that.")
        return safe, gap

    def _encode(self, text: str, gap: str) -> list[int]:
        def encode(part: str) -> list[int]:
            return self.tokenizer.encode(part, add_special_tokens=False, verbose=False)

        first, *rest = text.split(gap)
        # Some tokenizers put a space before a text's first word, so the rest follow a newline.
        return encode(first) + [i for x in rest for i in encode("\n" + x)[len(encode("\n")) :]]


def _at_time(template: str, now: datetime.datetime) -> str:
    """Fixes the template's clock at `now`, so that a run has the same tokens on every day."""
    if "strftime_now" not in template:
        return template
    codes = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpSTxXyY]", template)))
    filters = "".join(f" | replace({code!r}, {now.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template
