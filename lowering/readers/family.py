"""A family says which spec its models have, and how each file format spells them."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from lowering.model.spec import BaseSpec, Spec
from lowering.readers import families
from lowering.readers.draft import Draft
from lowering.readers.tensor_map import TensorMap
from lowering.weights.lazy import Weight

if TYPE_CHECKING:  # the GGUF reader imports this module
    from lowering.readers.gguf.draft import GgufDraft

Features = Mapping[str, Mapping[str, tuple[object, ...]]]
"""For each feature, its keys and the values that leave it off. Null always does."""
Convert = Callable[[Any, str, Weight], Weight]
"""(the spec, our name for a weight, what a file stores) -> the weight as the parts use it."""


def as_stored(spec: BaseSpec, name: str, weight: Weight) -> Weight:
    return weight


@dataclass(frozen=True, kw_only=True)
class HuggingFace:
    """How a family's config.json and safetensors are read."""

    model_types: tuple[str, ...]
    classes: tuple[str, ...]
    """What `architectures` may name."""
    defaults: Mapping[str, Any]
    """What the family's config class gives an absent key."""
    tensors: TensorMap
    keys: Mapping[str, str] = field(default_factory=dict)
    """The key for each of the spec's fields, beyond the common ones."""
    always: tuple[str, ...] = ()
    """The spec's flags that the family's code turns on, whatever the config says."""
    windows: Literal["never", "by_default", "on_request"] = "never"
    """A request is `use_sliding_window`, and applies from block `max_window_layers` on."""
    full_attention_period: int | str | None = None
    """Without `layer_types`, each block at this period has no window. A key may give the period."""
    window_theta: str | None = None
    """If the windowed blocks have a rope of their own, the key of its theta."""
    rope_keys: Mapping[str, str | None] = field(default_factory=dict)
    """Further keys that its rope block may have, each with the field that it sets, if any."""
    ships_code: bool = False
    """Whether its checkpoints come with an `auto_map` that names the publisher's code."""
    unsupported: Features = field(default_factory=dict)
    """The family's own features that we lack. For their keys, the common list does not count."""
    ignored: tuple[str, ...] | None = None
    """Keys that have no bearing, with wildcards. None ignores every key that is not known."""
    usual_name: Callable[[str], str] = lambda stored_name: stored_name
    """Translates a tensor's name, where some files have other names than `tensors` gives."""
    convert: Convert = as_stored
    is_unused: Callable[[Any, str], bool] = lambda spec, stored_name: False
    """Whether a stored tensor has no bearing on the model that the spec describes."""
    prepare: Callable[[Draft], None] = lambda draft: None
    finish: Callable[[Draft], None] = lambda draft: None
    """They read the settings that no table can, before the rope and the windows and after them."""


@dataclass(frozen=True, kw_only=True)
class Gguf:
    """How a family's GGUF files are read. Its keys are given without the architecture's prefix."""

    architecture: str
    """The value of `general.architecture`."""
    tensors: TensorMap
    keys: Mapping[str, str] = field(default_factory=dict)
    """The key for each of the spec's fields, beyond the common ones."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What the family's models have, for the keys that converters leave out."""
    always: tuple[str, ...] = ()
    """The spec's flags that it turns on."""
    paired_rows: bool = False
    """Whether the converter puts each rotary pair of query and key rows side by side."""
    windows: Literal["unknown", "every_block", "by_pattern"] = "unknown"
    """Which blocks have the window that a file gives."""
    activations: tuple[str, ...] = ("silu", "swish")
    """What `hidden_activation` may say."""
    ignored: tuple[str, ...] = ()
    """Keys that have no bearing, with wildcards."""
    multimodal: bool = False
    """Whether a file may also hold parts that see or hear."""
    is_unused: Callable[[Any, str], bool] = lambda spec, stored_name: False
    """Whether a stored tensor has no bearing on the model that the spec describes."""
    prepare: Callable[["GgufDraft"], None] = lambda draft: None
    finish: Callable[["GgufDraft"], None] = lambda draft: None
    """They read the settings that no table can, before the rope and the windows and after them."""
    recognize: Callable[["GgufDraft"], bool] | None = None
    """Tells the files of a family that borrows another's architecture.

    It is given every file, and may add faults.
    """


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    """The `architecture` of its specs."""
    spec: type[BaseSpec] = Spec
    """The class that holds its settings and composes its parts."""
    loops_are_chosen: bool = False
    """Whether it was trained to run any number of loops, so that the user may choose."""
    hugging_face: HuggingFace
    gguf: Gguf | None = None


@cache
def all_families() -> dict[str, Family]:
    """Find the families by name. Each module in `families` holds one, as `FAMILY`."""
    modules = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    found = (import_module(module.name).FAMILY for module in modules)
    return {family.name: family for family in found}


def gguf_families() -> dict[str, Gguf]:
    """Find the families that have GGUF files, by name."""
    return {name: family.gguf for name, family in all_families().items() if family.gguf}


def families_with_chosen_loops() -> list[str]:
    return [name for name, family in all_families().items() if family.loops_are_chosen]


def spec_class(settings: Mapping[str, Any]) -> type[BaseSpec]:
    """Give the class of the spec that has these fields. Validation refuses an unknown family."""
    family = all_families().get(str(settings.get("architecture")))
    return family.spec if family else Spec
