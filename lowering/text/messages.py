"""Checking the arguments of a chat, and turning them into the plain data that a template reads."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
from pydantic import BaseModel

from lowering.errors import LoweringError
from lowering.text.tokenizer import require_unicode

Message = dict[str, Any]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def read_messages(messages: object, is_read: Callable[[str], bool]) -> list[Message]:
    """Check a chat's messages. As in transformers, a key whose value is None is dropped.

    So is one of the caller's own, such as a time, if it is not plain data and is never read.
    """
    if isinstance(messages, list | tuple):
        messages = [_without_unread_objects(message, is_read) for message in messages]
    listed = _objects(messages, "messages", 'such as [{"role": "user", "content": "Hello"}]')
    if not listed:
        raise LoweringError("messages is empty, and a chat needs at least one message")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(listed)]


def read_tools(tools: object) -> list[dict[str, Any]] | None:
    return None if tools is None else _objects(tools, "tools", "each the JSON schema of a tool")


def read_options(options: object) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        _refuse("chat_template_kwargs", options, "a dict")
    return dict(_plain(options or {}, "chat_template_kwargs"))


def with_parts_joined(message: Message) -> Message:
    if isinstance(parts := message.get("content"), list):
        return message | {"content": "".join(part["text"] for part in parts)}
    return message


def _without_unread_objects(message: object, is_read: Callable[[str], bool]) -> object:
    def is_kept(key: str, value: object) -> bool:
        try:
            _plain(value, key)
        except LoweringError:
            return is_read(key)
        return True

    if not isinstance(message, Mapping):
        return message
    return {k: v for k, v in message.items() if k in ("role", "content") or is_kept(k, v)}


def _message(given: Message, name: str) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message:
        raise LoweringError(f"{name} has no role")
    if not (isinstance(message["role"], str) and message["role"]):
        _refuse(f"{name}.role", message["role"], 'a name such as "user"')
    if "tool_calls" in message:
        _objects(message["tool_calls"], f"{name}.tool_calls", "one for each call")
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    if reasoning is not None:  # templates know it by either name
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}

    if "content" in message:
        _check_content(message["content"], f"{name}.content")
    elif not (message.get("tool_calls") or reasoning or message.get("tools")):
        raise LoweringError(f"{name} has no content")
    return message


def _check_content(content: object, name: str) -> None:
    if isinstance(content, str):
        return
    if not isinstance(content, list):
        _refuse(name, content, "text or a list of text parts")
    for index, part in enumerate(content):
        if not isinstance(part, dict):
            _refuse(f"{name}[{index}]", part, 'a part such as {"type": "text", "text": "Hello"}')
        if part.get("type") != "text":
            _refuse(f"{name}[{index}].type", part.get("type"), '"text", which is all a model reads')
        if not isinstance(part.get("text"), str):
            _refuse(f"{name}[{index}].text", part.get("text"), "text")


def _objects(value: object, name: str, hint: str) -> list[dict[str, Any]]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        _refuse(name, value, f"a list of dicts, {hint}")
    listed = []
    for index, item in enumerate(value):
        if callable(item) or not isinstance(plain := _plain(item, f"{name}[{index}]"), dict):
            raise LoweringError(
                f"{name}[{index}] ({reprlib.repr(item)}) is not a dict; "
                f"{name} is a list of dicts, {hint}"
            )
        listed.append(plain)
    return listed


def _plain(value: object, name: str) -> Any:
    """Rebuild a value from JSON's types, so that a template can call no method of the caller's."""
    if isinstance(value, str):
        require_unicode(value, name)
        return str.__str__(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, BaseModel):
        return _plain(value.model_dump(), name)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value), name)
    if isinstance(value, Mapping):
        return {_plain(key, name): _plain(item, f"{name}.{key}") for key, item in value.items()}
    if not isinstance(value, list | tuple):
        _refuse(name, value, "text, a number, a list or a dict")
    return [_plain(item, f"{name}[{index}]") for index, item in enumerate(value)]


def _refuse(name: str, value: object, wanted: str) -> NoReturn:
    raise LoweringError(f"{name} ({reprlib.repr(value)}) is not {wanted}")
