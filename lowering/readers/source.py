"""What a reader makes of a checkpoint. Nothing past the readers knows of its format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lowering.errors import Fault
from lowering.model.spec import BaseSpec
from lowering.readers.quantized.scheme import Scheme
from lowering.text.files import TextFiles
from lowering.weights.lazy import FLOAT32, Weight


@dataclass(frozen=True)
class Config:
    """A model's settings as they were read, not yet validated."""

    origin: str
    """The file, as faults name it."""
    values: Mapping[str, Any]
    """By the Spec's field names. What the file does not give is left out."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The file's name for each field, where it is not the Spec's own."""
    faults: tuple[Fault, ...] = ()
    """Settings that the reader refuses. They are reported with those that validation finds."""
    weight_type: np.dtype[Any] = FLOAT32
    """What the file says its weights are. It serves size estimates and random weights."""
    left_out: tuple[str, ...] = ()
    """The parts of the checkpoint that are not the text model, such as "vision"."""
    may_be_tied: bool = False
    """Whether the embedding serves as the head of an untied model that stores none."""
    scheme: Scheme | None = None
    """How its safetensors are quantized, if they are."""


@dataclass(frozen=True)
class Tensors:
    origin: str
    stored: Mapping[str, Weight]
    """By the file's own names, less the harmless extras that the reader knows."""
    stored_name: Callable[[str], str]
    """The Spec's name for a weight -> the file's."""
    convert: Callable[[str, Weight], Weight] = lambda name, weight: weight
    """(the Spec's name for a weight, what is stored) -> the weight as the parts use it."""


@dataclass(frozen=True)
class Source:
    """A model as a reader gives it: its config, and functions that read its tensors and text.

    Only the config is read at once, so a bad one is refused before any weights download.
    """

    config: Config
    tensors: Callable[[BaseSpec], Tensors] | None = None
    """Given the validated Spec. None for a lone config."""
    text: Callable[[], TextFiles] = TextFiles
    remote: bool = False
    """Whether `tensors` has to download."""
    close: Callable[[], None] = lambda: None
    """Is called after the last weight is read. It refuses a source whose files have changed."""
