"""Which blocks have a sliding window."""

from typing import Literal

from pydantic import PositiveInt

from lowering.readers.draft import Draft
from lowering.readers.family import HuggingFace

_LayerTypes = list[Literal["full_attention", "sliding_attention"]] | None


def read_windows(draft: Draft, family: HuggingFace) -> None:
    block_count = draft.size("block_count") or 0
    listed = _listed_blocks(draft, block_count)

    if family.windows == "never":
        _refuse_windows(draft, listed)
    elif family.windows == "by_default":
        _set_windows(draft, _periodic(draft, family, block_count) if listed is None else listed)
    elif draft.parse("use_sliding_window", bool | None):
        _set_windows(draft, _late_blocks(draft, block_count) if listed is None else listed)
    elif listed:
        draft.refuse("layer_types has sliding_attention, but use_sliding_window is off")


def _listed_blocks(draft: Draft, block_count: int) -> list[int] | None:
    layer_types = draft.parse("layer_types", _LayerTypes)
    if layer_types is None or not block_count:
        return None
    if len(layer_types) != block_count:
        draft.refuse(
            f"layer_types has {len(layer_types)} entries for {draft.show('num_hidden_layers')}"
        )
        return None
    return [block for block, kind in enumerate(layer_types) if kind == "sliding_attention"]


def _periodic(draft: Draft, family: HuggingFace, block_count: int) -> list[int] | None:
    period = family.full_attention_period
    if isinstance(period, str):
        period = draft.parse(period, PositiveInt)
    return [block for block in range(block_count) if (block + 1) % period] if period else None


def _late_blocks(draft: Draft, block_count: int) -> list[int]:
    first = draft.parse("max_window_layers", int)
    if first is None or draft.get("sliding_window") is None:
        return []
    return [block for block in range(block_count) if block >= first]


def _set_windows(draft: Draft, blocks: list[int] | None) -> None:
    draft.asked.add("sliding_window")
    if blocks != []:
        draft.take("sliding_window", "sliding_window")
        draft.set("windowed_blocks", blocks, "layer_types")


def _refuse_windows(draft: Draft, listed: list[int] | None) -> None:
    """Runtimes disagree on a window in a family that has none: some apply it, some do not."""
    reason = f"but windows are not supported with {draft.show('model_type')}"
    if listed:
        draft.refuse(f"layer_types has sliding_attention, {reason}")
    elif draft.get("use_sliding_window") is not False:
        window, context = draft.parse("sliding_window", int | None), draft.size("maximum_context")
        if window and context and window < context:
            draft.refuse(f"{draft.show('sliding_window')} is set, {reason}")
