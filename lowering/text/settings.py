"""What the files beside a vocabulary say about it: added tokens, their roles, and switches."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from lowering.text.files import Document, read_document, read_json, reading

SETTINGS_FILE = "tokenizer_config.json"
OLDER_FILES = _MAP_FILE, _ADDED_FILE = "special_tokens_map.json", "added_tokens.json"

_USUAL_ROLES = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
_LLAMA_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GPT_2_ROLES = dict.fromkeys(_LLAMA_ROLES, "<|endoftext|>")
_INFILLING = {"prefix": "▁<PRE>", "middle": "▁<MID>", "suffix": "▁<SUF>", "eot": "▁<EOT>"}
_DEFAULT_ROLES = {
    "LlamaTokenizer": _LLAMA_ROLES,
    "CodeLlamaTokenizer": _LLAMA_ROLES | {f"{key}_token": one for key, one in _INFILLING.items()},
    "IQuestCoderTokenizer": _LLAMA_ROLES,
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad")},
    "GPT2Tokenizer": _GPT_2_ROLES,
    "GPTNeoXTokenizer": _GPT_2_ROLES | {"pad_token": "<|padding|>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
_FAMILY_CLASSES = {"qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}


@dataclass(frozen=True)
class AddedToken:
    """A token that is cut out of the text before the vocabulary sees it."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


@dataclass(frozen=True)
class NamedTemplate:
    name: str
    template: str


@dataclass(frozen=True)
class Settings:
    """By the names in tokenizer_config.json. None leaves a choice to the tokenizer's class."""

    tokenizer_class: str | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    chat_template: str | list[NamedTemplate] | None = None
    added_tokens_decoder: dict[int, AddedToken] = field(default_factory=dict)
    additional_special_tokens: list[str | AddedToken] | None = None
    extra_special_tokens: list[str | AddedToken] | dict[str, str | AddedToken] | None = None
    named_tokens: dict[str, str | AddedToken | None] = field(default_factory=dict)
    """`bos_token` and each other key that names a token. None takes a class's default away."""

    @property
    def class_name(self) -> str:
        return (self.tokenizer_class or "").removesuffix("Fast")

    @property
    def roles(self) -> dict[str, str]:
        """The text of each token that has a name, such as `bos_token`."""
        return {role: token.content for role, token in self._named().items()}

    @property
    def special_tokens(self) -> list[AddedToken]:
        """The tokens that are called special by their text, with no id."""
        extra = self.extra_special_tokens if isinstance(self.extra_special_tokens, list) else []
        unnamed = extra or self.additional_special_tokens or []
        return [*self._named().values(), *map(_as_special, filter(None, unnamed))]

    def _named(self) -> dict[str, AddedToken]:
        extra = self.extra_special_tokens if isinstance(self.extra_special_tokens, dict) else {}
        tokens = {**self.named_tokens, **extra}
        return {role: _as_special(token) for role, token in tokens.items() if token}


@dataclass(frozen=True)
class _ModelConfig:
    model_type: str | None = None
    tokenizer_class: str | None = None


_SETTINGS = TypeAdapter(Settings)
_NAMED_TOKENS = TypeAdapter(dict[str, str | AddedToken | None])


def read_settings(folder: Path) -> Settings:
    """Read a folder's settings, with the names that its tokenizer's class gives by default."""
    settings = read_settings_file(folder / SETTINGS_FILE)
    if not settings.added_tokens_decoder:
        settings = _with_older_files(settings, folder)
    defaults = _DEFAULT_ROLES.get(settings.class_name or _implied_class(folder), {})
    return replace(settings, named_tokens={**defaults, **settings.named_tokens})


def read_settings_file(path: Path) -> Settings:
    """Read the settings in one file. A file that is absent has none."""
    document: Document = read_document(path, path) if path.exists() else {}
    named = {key: value for key, value in document.items() if _names_a_token(key, value)}
    with reading(path):
        tokens = _NAMED_TOKENS.validate_python(named)
        return _SETTINGS.validate_python(document | {"named_tokens": tokens})


def json_file(document: Document) -> bytes:
    """Write settings for people to read. A lone surrogate stays the escape that it was."""
    return json.dumps(document, indent=2, ensure_ascii=False).encode(errors="backslashreplace")


def _names_a_token(key: str, value: Any) -> bool:
    if key in _USUAL_ROLES:
        return True
    is_token = isinstance(value, str) or (isinstance(value, dict) and "content" in value)
    return key.endswith("_token") and not key.startswith("add_") and (is_token or value is None)


def _implied_class(folder: Path) -> str:
    """Name the class that transformers takes when the settings name none."""
    if not (folder / "tokenizer.json").exists():
        return "LlamaTokenizer"
    config = read_json(folder / "config.json", _ModelConfig)
    name = config.tokenizer_class or _FAMILY_CLASSES.get(config.model_type or "", "")
    return name.removesuffix("Fast")


def _with_older_files(settings: Settings, folder: Path) -> Settings:
    """Before `added_tokens_decoder`, two files of their own held the added tokens."""
    mapped = read_settings_file(folder / _MAP_FILE)
    mapped = replace(mapped, named_tokens=settings.named_tokens | mapped.named_tokens)
    settings = replace(settings, **{name: value for name, value in vars(mapped).items() if value})
    special = {token.content: token for token in settings.special_tokens}
    added = read_json(folder / _ADDED_FILE, dict[str, int])
    return replace(
        settings,
        added_tokens_decoder={
            token: special.get(content, AddedToken(content, normalized=True))
            for content, token in added.items()
        },
    )


def _as_special(token: str | AddedToken) -> AddedToken:
    return replace(AddedToken(token) if isinstance(token, str) else token, special=True)
