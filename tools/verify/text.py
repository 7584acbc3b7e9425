"""An export's tokenizer, chat template, end tokens and sampling, against the source's.

They are compared by what they do, since two formats or two releases may write other files for them.
"""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from lowering.errors import LoweringError
from lowering.readers.gguf.end_tokens import END_SPELLINGS
from lowering.storage.manifest import Manifest
from lowering.text.chat import ChatTemplate, load_chat_template
from lowering.text.collect import TEXT_FILES
from lowering.text.files import TextFiles
from lowering.text.sampling_defaults import read_sampling_defaults
from lowering.text.tokenizer import Tokenizer, load_tokenizer
from lowering.tools.verify.probe import PASSAGE, has_tokenizer
from lowering.tools.verify.report import Fault

_TEXTS = (PASSAGE, "  Ünï\tcödé, 你好 🙂\r\n\n   1234567 it's DON'T")
_ASKED, _ANSWERED = {"role": "user", "content": " Hi\n"}, {"role": "assistant", "content": "Ho"}
_CHATS = (
    [_ASKED],
    [_ASKED, _ANSWERED, _ASKED],
    [{"role": "system", "content": "Be brief."}, _ASKED],
)
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "g", "parameters": {"properties": {}}},
}

Finding = Fault | str
"""A fault, or a note."""


def compare_text(folder: Path, manifest: Manifest, source: TextFiles) -> list[Finding]:
    """What a user added to an export whose source has none of it gets only a note."""
    present = (name for name in TEXT_FILES if (folder / name).is_file())
    held = {name: (folder / name).read_bytes() for name in present}
    if held == source.files and manifest.end_tokens == source.end_tokens:
        return []
    with TemporaryDirectory(prefix="lowering-verify-") as temporary:
        true = Path(temporary)
        for name, content in source.files.items():
            (true / name).write_bytes(content)
        ours, theirs = (load_tokenizer(f) if has_tokenizer(f) else None for f in (folder, true))
        return [
            *_tokenizers(ours, theirs, manifest.interface.vocabulary_size),
            *_templates(load_chat_template(folder), load_chat_template(true)),
            *_end_tokens(set(manifest.end_tokens), source, theirs),
            *_sampling(folder, true),
        ]


def _tokenizers(ours: Tokenizer | None, theirs: Tokenizer | None, size: int) -> Iterator[Finding]:
    if ours is None or theirs is None:
        yield from _unpaired("tokenizer", ours, theirs)
    elif any(ours.encode(text) != theirs.encode(text) for text in _TEXTS):
        yield Fault(message="the tokenizer: it gives a text other ids than the source's does")
    else:
        for token, added in theirs.vocabulary.added.items():
            if token in theirs.encode(added.content) and token not in ours.encode(added.content):
                yield Fault(
                    message=f"the tokenizer: it does not read {added.content!r} as one token"
                )
                return
        for token in range(size):
            mine, true = (one.vocabulary.spell(token, False) for one in (ours, theirs))
            # Converters make up names for the rows that the publisher's vocabulary leaves unused.
            if mine != true and ((mine and true) or theirs.vocabulary.is_special(token)):
                yield Fault(message=f"the tokenizer: id {token} is {mine!r}, and not {true!r}")
                return


def _templates(ours: ChatTemplate | None, theirs: ChatTemplate | None) -> Iterator[Finding]:
    if ours is None or theirs is None:
        yield from _unpaired("chat template", ours, theirs)
    elif _prompts(ours) != _prompts(theirs):
        yield Fault(message="the chat template: it writes another prompt than the source's does")


def _prompts(template: ChatTemplate) -> list[str | None]:
    def prompt(chat: list[dict[str, str]], with_tools: bool) -> str | None:
        try:
            return template.render(chat, tools=[_TOOL] if with_tools else None)
        except LoweringError:
            return None

    return [prompt(chat, with_tools) for chat in _CHATS for with_tools in (False, True)]


def _unpaired(part: str, ours: object, theirs: object) -> Iterator[Finding]:
    if theirs:
        yield Fault(message=f"the {part}: the source has one, and the export has none")
    elif ours:
        yield f"the export's {part} was not checked, as the source has none"


def _end_tokens(
    ours: set[int], source: TextFiles, tokenizer: Tokenizer | None
) -> Iterator[Finding]:
    """A GGUF also ends at tokens with certain spellings, which its checkpoint may not list."""
    if ours == (theirs := set(source.end_tokens)):
        return
    message = f"the end tokens: the export has {sorted(ours)}, and the source {sorted(theirs)}"
    spelled = set()
    if tokenizer:
        spelled = set(map(tokenizer.vocabulary.find, END_SPELLINGS)) - {tokenizer.end_token}
    excused = spelled if source.ends_by_spelling else spelled - theirs
    yield message if ours ^ theirs <= excused else Fault(message=message)


def _sampling(folder: Path, true: Path) -> Iterator[Finding]:
    """These are only defaults, which users may edit and converters drop."""
    ours, theirs = (vars(read_sampling_defaults(one)) for one in (folder, true))
    for name, value in ours.items():
        if value != theirs[name]:
            yield f"the default {name} is {value} in the export, and {theirs[name]} in the source"
