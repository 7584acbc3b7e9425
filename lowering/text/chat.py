"""The publisher's chat template, which turns messages and tools into a prompt."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowering.passes.errors import LoweringError
from lowering.text.files import read_json, read_text
from lowering.text.messages import read_messages, read_options, read_tools, with_parts_joined
from lowering.text.prompt import Prompt, encode_as_text
from lowering.text.settings import Settings, read_settings
from lowering.text.template import Template
from lowering.text.tokenizer import Tokenizer

Objects = Iterable[Mapping[str, Any]]

TEMPLATE_FILES = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
"""The files that hold one template each, and its name. A later file outranks an earlier one."""


@dataclass(frozen=True)
class ChatTemplate:
    templates: Mapping[str, Template]
    """By name: `tool_use` for a chat with tools, and `default` for any chat."""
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
        asked = self._prompt(messages, tools, options)
        failures = []
        for prompt in _with_each_empty_content(asked):
            try:
                text = prompt.render()
            except LoweringError as failure:
                failures.append(failure)
            else:
                _refuse_ignored_tools(prompt, text)
                return prompt, text
        raise failures[-1]

    def _prompt(self, messages: object, tools: object, options: object) -> Prompt:
        chat, schemas, given = read_messages(messages), read_tools(tools), read_options(options)
        name = "tool_use" if schemas is not None and "tool_use" in self.templates else "default"
        if name not in self.templates:
            origin = self.templates["tool_use"].origin
            raise LoweringError(f"{origin}: the only chat template is tool_use, so it needs tools")
        template = self.templates[name]
        _refuse_unread_options(template, given)
        if (
            any(isinstance(one.get("content"), list) for one in chat)
            and "text" not in template.keys
        ):
            chat = list(map(with_parts_joined, chat))

        own = {"add_generation_prompt": True, "tools": None, "documents": None, **self.roles}
        own |= {role: given.pop(role) for role in self.roles if role in given}
        return Prompt(template, own, given | {"messages": chat, "tools": schemas})


def _with_each_empty_content(prompt: Prompt) -> Iterator[Prompt]:
    """Offer the ways to write a tool call with no content, as each template accepts only some."""
    yield prompt
    messages = prompt.said["messages"]
    for index, message in enumerate(messages):
        if "content" not in message and not prompt.template.keys & (message.keys() - {"role"}):
            raise LoweringError(
                f"messages[{index}] has no content, and the chat template does not read its "
                + " or ".join(key for key in message if key != "role")
            )
    if any("content" not in message for message in messages):
        for empty in (None, ""):
            yield prompt.saying(messages=[{"content": empty} | message for message in messages])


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
    templates = {
        name: Template(folder / file, source)
        for file, name in TEMPLATE_FILES.items()
        if (folder / file).exists() and (source := read_text(folder / file))
    }
    if not templates:
        templates = _listed_templates(folder / "tokenizer_config.json", settings)
    if not templates:
        origin = folder / "chat_template.json"
        templates = _listed_templates(origin, read_json(origin, Settings))
    return ChatTemplate(templates, settings.roles) if templates else None


def _listed_templates(origin: Path, settings: Settings) -> dict[str, Template]:
    if not isinstance(listed := settings.chat_template, list):
        return {"default": Template(origin, listed)} if listed else {}
    usable = [entry for entry in listed if entry.name in TEMPLATE_FILES.values()]
    if listed and not usable:
        names = ", ".join(entry.name for entry in listed)
        raise LoweringError(f"{origin}: chat_template has {names} but no default")
    return {entry.name: Template(origin, entry.template) for entry in usable}
