"""The architectures that we compute, by `general.architecture`. A new one is a new entry."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Architecture:
    always: tuple[str, ...] = ()
    """The Spec's flags that it turns on."""
    paired_rows: bool = False
    """Whether the converter puts each rotary pair of query and key rows side by side."""
    windows: bool = False
    """Whether a window is known to be on every block."""
    loops: bool = False


ARCHITECTURES = {
    "llama": Architecture(paired_rows=True, windows=True, loops=True),
    "qwen2": Architecture(always=("query_key_value_bias",)),
    "qwen3": Architecture(always=("query_key_norm",)),
}
