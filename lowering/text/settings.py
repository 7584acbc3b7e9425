"""What the files beside a vocabulary say about it: added tokens, their roles, and switches."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from lowering.text.files import read_json

_ROLES = (
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
)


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
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    sep_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    cls_token: str | AddedToken | None = None
    mask_token: str | AddedToken | None = None
    additional_special_tokens: list[str | AddedToken] | None = None
    extra_special_tokens: list[str | AddedToken] | dict[str, str | AddedToken] | None = None

    @property
    def roles(self) -> dict[str, str]:
        """The text of each token that has a role, such as `bos_token`."""
        tokens = {role: getattr(self, role) for role in _ROLES}
        return {role: _as_special(token).content for role, token in tokens.items() if token}

    @property
    def special_tokens(self) -> list[AddedToken]:
        """The tokens that are called special by their text, with no id."""
        extra = self.extra_special_tokens or self.additional_special_tokens or []
        tokens = [getattr(self, role) for role in _ROLES]
        tokens += extra.values() if isinstance(extra, dict) else extra
        return [_as_special(token) for token in tokens if token]


def read_settings(folder: Path) -> Settings:
    settings = read_json(folder / "tokenizer_config.json", Settings)
    if not settings.added_tokens_decoder:
        settings = _with_older_files(settings, folder)
    return settings


def with_default_roles(settings: Settings) -> Settings:
    """Every class that we know has the same defaults."""
    return replace(
        settings,
        bos_token=settings.bos_token or "<s>",
        eos_token=settings.eos_token or "</s>",
        unk_token=settings.unk_token or "<unk>",
    )


def _with_older_files(settings: Settings, folder: Path) -> Settings:
    """Before `added_tokens_decoder`, two files of their own held the added tokens."""
    mapped = read_json(folder / "special_tokens_map.json", Settings)
    settings = replace(settings, **{name: value for name, value in vars(mapped).items() if value})
    special = {token.content: token for token in settings.special_tokens}
    added = read_json(folder / "added_tokens.json", dict[str, int])
    return replace(
        settings,
        added_tokens_decoder={
            token: special.get(content, AddedToken(content, normalized=True))
            for content, token in added.items()
        },
    )


def _as_special(token: str | AddedToken) -> AddedToken:
    return replace(AddedToken(token) if isinstance(token, str) else token, special=True)
