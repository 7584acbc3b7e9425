"""Which blocks have a sliding window."""

from pydantic import PositiveInt

from lowering.readers.family import Gguf
from lowering.readers.gguf.draft import GgufDraft
from lowering.readers.gguf.lost_windows import restore_window

WINDOW = "attention.sliding_window"
PATTERN = "attention.sliding_window_pattern"


def read_windows(draft: GgufDraft, family: Gguf) -> None:
    key = draft.key(WINDOW)
    if not draft.has(WINDOW):
        restore_window(draft)
    window = draft.parse(key, int | None)
    blocks = _windowed_blocks(draft) if family.windows == "by_pattern" else None
    if not window:
        if blocks and draft.has(PATTERN):
            draft.refuse(f"{draft.show(draft.key(PATTERN))} needs a {key}")
    elif family.windows != "unknown":
        draft.take("sliding_window", key)
        draft.set("windowed_blocks", blocks, draft.key(PATTERN))
    elif window < (draft.size("maximum_context") or 0):
        draft.refuse(f"{draft.show(key)} is set, but not which blocks have that window")


def _windowed_blocks(draft: GgufDraft) -> list[int]:
    """The pattern is a flag for each block, or the period of the blocks that have no window."""
    if isinstance(draft.get(draft.key(PATTERN)), list):
        flags = draft.for_each_block(PATTERN, bool) or []
        return [block for block, slides in enumerate(flags) if slides]
    period = draft.parse(draft.key(PATTERN), PositiveInt) or 1
    return [block for block in range(draft.size("block_count") or 0) if (block + 1) % period]
