"""The publisher's chat template, which turns messages and tools into a prompt."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowering.passes.errors import LoweringError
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
        chat, schemas, given = read_messages(messages), read_tools(tools), read_options(options)
        _refuse_unread_options(self.template, given)
        _refuse_unread_messages(self.template, chat)
        own = {"add_generation_prompt": True, "tools": None, "documents": None, **self.roles}
        own |= {role: given.pop(role) for role in self.roles if role in given}
        prompt = Prompt(self.template, own, given | {"tools": schemas})

        *preferred, last = _forms(self.template, chat)
        for form in preferred:
            with suppress(LoweringError):
                text = prompt.saying(messages=form).render()
                if not _prints_parts(text, form):
                    break
        else:
            form, text = last, prompt.saying(messages=last).render()
        prompt = prompt.saying(messages=form)
        _refuse_ignored_tools(prompt, text)
        return prompt, text


def _forms(template: Template, chat: list[Message]) -> Iterator[list[Message]]:
    """Offer the ways to write a chat, transformers' way first. A template accepts only some."""
    joined = list(map(with_parts_joined, chat))
    for form in [chat, joined] if joined != chat and "text" in template.keys else [joined]:
        yield form
        if any("content" not in message for message in form):
            for empty in (None, ""):
                yield [{"content": empty} | message for message in form]


def _prints_parts(text: str, chat: list[Message]) -> bool:
    """Say whether a template took a list of parts for text, and wrote the list itself."""
    contents = (message.get("content") for message in chat)
    return any(repr(parts) in text for parts in contents if isinstance(parts, list))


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
