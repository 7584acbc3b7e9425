"""A session's draft model: loading it, and refusing one that cannot be used."""

import filecmp
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

from lowering.errors import LoweringError
from lowering.runtime.draft_ledger import Ledger, Stopwatch
from lowering.runtime.engine import Engine, load_engine
from lowering.runtime.sequence import Sequence
from lowering.storage.integrity import open_export, refuse_if_replaced
from lowering.text.tokenizer import find_vocabulary, load_tokenizer

_TRIALS, _TRIAL_TOKENS = 3, 32
_MOST_TOKENS_SHOWN = 3


@dataclass
class Reading:
    """What a draft has read of one text."""

    sequence: Sequence
    skipped: int = 0
    """How many tokens it leaves out after the first. That one stays, as it may be BOS."""


@dataclass(frozen=True)
class Draft:
    engine: Engine
    ledger: Ledger = field(default_factory=Ledger)
    readings: WeakKeyDictionary[Sequence, Reading] = field(default_factory=WeakKeyDictionary)
    """For each of the large model's sequences."""


def load_draft(folder: Path, model: Engine, provider: str | None, threads: int | None) -> Draft:
    """Load the export in `folder` to draft for `model`, and take a first measure of its speed."""
    _check_steps_are_exact(model)
    manifest = open_export(folder)
    _check_same_tokens(folder, model, manifest.interface.vocabulary_size)
    refuse_if_replaced(model.folder, model.manifest)
    draft = Draft(load_engine(folder, manifest, provider, threads, kernels=True))
    length = min(_TRIAL_TOKENS, manifest.interface.maximum_context - 1)
    for _ in range(_TRIALS if length else 0):
        sequence = Sequence(draft.engine)
        for count in (length, 1):
            watch = Stopwatch()
            sequence.feed([0] * count)
            draft.ledger.costs.note_draft_run(count, len(sequence), watch.seconds())
    return draft


def _check_steps_are_exact(model: Engine) -> None:
    if not model.interface.exact_steps:
        cause = "its steps are not exact; export it for the target 'cpu'"
    elif not model.kernels:
        cause = "it is running without our kernels"
    else:
        return
    raise LoweringError(
        f"{model.folder} cannot use a draft: checking several tokens at once could change its "
        f"text, as {cause}"
    )


def _check_same_tokens(folder: Path, model: Engine, rows: int) -> None:
    """Refuse a draft in which some id means other text. Rows of padding mean none."""
    ours, theirs = load_tokenizer(model.folder).vocabulary, load_tokenizer(folder).vocabulary
    our_file, their_file = find_vocabulary(model.folder), find_vocabulary(folder)
    assert our_file
    assert their_file
    if ours.added == theirs.added and filecmp.cmp(our_file, their_file, shallow=False):
        return  # spelling every token takes most of a second
    differences = [
        (token, their_text, our_text)
        for token in range(max(rows, model.interface.vocabulary_size))
        if (their_text := theirs.spell(token, False)) != (our_text := ours.spell(token, False))
    ]
    if differences:
        shown = "; ".join(
            f"id {token} is {_quoted(their_text)} in the draft and {_quoted(our_text)} in the model"
            for token, their_text, our_text in differences[:_MOST_TOKENS_SHOWN]
        )
        raise LoweringError(
            f"{folder} cannot draft for {model.folder}, as its {their_file.name} is another "
            f"tokenizer, which differs at {len(differences):,} of the ids: {shown}"
        )


def _quoted(spelling: bytes) -> str:
    return repr(spelling.decode(errors="backslashreplace")) if spelling else "unused"
