"""The publisher's chat template, rendered in a sandbox as transformers renders it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lowering.passes.errors import LoweringError
from lowering.text.files import read_json, read_text, reading
from lowering.text.settings import Settings, read_settings


@dataclass(frozen=True)
class ChatTemplate:
    origin: Path
    template: Template
    roles: Mapping[str, str]
    """`bos_token` and its like, which templates read as variables."""

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The prompt for the assistant's next turn. It holds every special token that it needs."""
        try:
            return self.template.render(
                messages=[dict(message) for message in messages],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self.roles,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise LoweringError(f"{self.origin}: the chat template failed: {error}") from error


def load_chat_template(folder: Path) -> ChatTemplate | None:
    settings = read_settings(folder)
    if (origin := folder / "chat_template.jinja").exists():
        source: str | None = read_text(origin)
    elif settings.chat_template:
        origin = folder / "tokenizer_config.json"
        source = _default_template(origin, settings)
    else:
        origin = folder / "chat_template.json"
        source = _default_template(origin, read_json(origin, Settings))
    if not source:
        return None
    with reading(origin):
        return ChatTemplate(origin, compile_template(source), settings.roles)


def _default_template(origin: Path, settings: Settings) -> str | None:
    if not isinstance(settings.chat_template, list):
        return settings.chat_template
    templates = {entry.name: entry.template for entry in settings.chat_template}
    if templates and "default" not in templates:
        raise LoweringError(f"{origin}: chat_template has {', '.join(templates)} but no default")
    return templates.get("default")


def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    # Jinja's own filter escapes HTML and sorts keys, and the model was not trained on that.
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(source)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
