"""The publisher's chat template, which turns messages and tools into a prompt."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowering.errors import LoweringError
from lowering.text.messages import (
    Message,
    read_messages,
    read_options,
    read_tools,
    with_parts_joined,
)
from lowering.text.prompt import Prompt, encode_as_text
from lowering.text.settings import read_settings
from lowering.text.template import Template
from lowering.text.template_files import read_template
from lowering.text.tokenizer import Tokenizer

Objects = Iterable[Mapping[str, Any]]

_PRINTED_PART = re.compile(r"""(["'])type\1: ?\1text\1""")


@dataclass(frozen=True)
class ChatTemplate:
    template: Template
    roles: Mapping[str, str]
    """`bos_token` and its like, which templates read as variables."""

    def render(
        self,
        messages: Objects,
        *,
        tools: Objects | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Write the prompt for the assistant's next turn, with every special token it needs."""
        _, text = self._write(messages, tools, chat_template_kwargs)
        return text

    def encode(
        self,
        tokenizer: Tokenizer,
        messages: Objects,
        *,
        tools: Objects | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        split_special_tokens: bool = True,
    ) -> list[int]:
        """Return the ids of the prompt for the assistant's next turn.

        What the arguments say is text, even if it spells a control token. Without
        `split_special_tokens`, such a spelling is read as the token.
        """
        prompt, text = self._write(messages, tools, chat_template_kwargs)
        if split_special_tokens:
            return encode_as_text(prompt, text, tokenizer.vocabulary)
        return tokenizer.encode(text, add_special_tokens=False)

    def _write(self, messages: object, tools: object, options: object) -> tuple[Prompt, str]:
        chat = read_messages(messages, is_read=lambda key: key in self.template.keys)
        schemas, given = read_tools(tools), read_options(options)
        _refuse_unread_options(self.template, given)
        _refuse_unread_messages(self.template, chat)
        own = {"add_generation_prompt": True, "tools": None, "documents": None, **self.roles}
        own |= {role: given.pop(role) for role in self.roles if role in given}
        prompt = Prompt(self.template, own, given | {"tools": schemas})

        joined = list(map(with_parts_joined, chat))
        if joined != chat and not _reads_parts(prompt, chat):
            chat = joined
        prompt, text = _with_messages(prompt, chat)
        _refuse_ignored_tools(prompt, text)
        return prompt, text


def _with_messages(prompt: Prompt, chat: list[Message]) -> tuple[Prompt, str]:
    """Render a chat. Some templates want a tool call's absent content to be None, or empty."""
    if any("content" not in message for message in chat):
        for absent in ({}, {"content": None}):
            with suppress(LoweringError):
                written = prompt.saying(messages=[absent | message for message in chat])
                return written, written.render()
        chat = [{"content": ""} | message for message in chat]
    written = prompt.saying(messages=chat)
    return written, written.render()


def _reads_parts(prompt: Prompt, chat: list[Message]) -> bool:
    """Try whether a template takes content as a list. Many fail, drop it or print it as a list."""
    marks = {
        index: f"Part of message {index}."
        for index, message in enumerate(chat)
        if isinstance(message.get("content"), list)
    }
    trial = list(chat)
    for index, mark in marks.items():
        trial[index] = chat[index] | {"content": [{"type": "text", "text": mark}]}
    try:
        _, text = _with_messages(prompt, trial)
    except LoweringError:
        return False
    return all(mark in text for mark in marks.values()) and not _PRINTED_PART.search(text)


def _refuse_unread_messages(template: Template, chat: list[Message]) -> None:
    for index, message in enumerate(chat):
        others = [key for key in message if key != "role"]
        if "content" not in message and template.keys.isdisjoint(others):
            raise LoweringError(
                f"messages[{index}] has no content, and the chat template does not read its "
                + " or ".join(others)
            )


def _refuse_unread_options(template: Template, options: Mapping[str, Any]) -> None:
    for name in options:
        if name in ("messages", "tools"):
            raise LoweringError(f"chat_template_kwargs has {name!r}, which is its own argument")
        if name not in template.variables:
            known = sorted(template.variables - {"messages", "tools"})
            raise LoweringError(
                f"chat_template_kwargs has {name!r}, which the chat template does not read; "
                f"it reads {', '.join(known) or 'no options'}"
            )


def _refuse_ignored_tools(prompt: Prompt, text: str) -> None:
    text_without = None
    if prompt.said["tools"]:
        with suppress(LoweringError):  # a template that needs tools does not ignore them
            text_without = prompt.saying(tools=None).render()
    if text == text_without:
        raise LoweringError(
            f"tools were given, but the chat template in {prompt.template.origin} leaves them out "
            "of the prompt"
        )


def load_chat_template(folder: Path) -> ChatTemplate | None:
    settings = read_settings(folder)
    template = read_template(folder, settings)
    return ChatTemplate(template, settings.roles) if template else None
