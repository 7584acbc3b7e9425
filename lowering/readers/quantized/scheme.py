"""A quantization config, by its own keys and with its own meanings."""

import re
from abc import abstractmethod
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, Field, model_validator

from lowering.readers.quantized.coded import Coded
from lowering.readers.quantized.module import Module

Size = Annotated[int, Field(strict=True, gt=0, lt=1 << 31)]


def _checked_group_size(size: int) -> int:
    if size == 0:
        raise ValueError("it is neither positive nor -1")
    return size


GroupSize = Annotated[
    int, Field(strict=True, ge=-1, lt=1 << 31), AfterValidator(_checked_group_size)
]
"""-1 stands for a whole row."""


def check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error})") from error


class Settings(BaseModel, frozen=True, extra="forbid"):
    """A null stands for the default. A key that we do not know must be off."""

    harmless: ClassVar[tuple[str, ...]] = ()
    """Keys that bear only on calibration, kernels or activations, or that the tensors show."""

    @model_validator(mode="before")
    @classmethod
    def _keep_what_matters(cls, document: Any) -> Any:
        if not isinstance(document, dict):
            return document
        return {
            key: value
            for key, value in document.items()
            if (value is not None if key in cls.model_fields else value and key not in cls.harmless)
        }


class Scheme(Settings, frozen=True):
    quant_method: str

    @abstractmethod
    def estimated_bits(self) -> float:
        """Guess, without the tensors, what a weight of a block's matrices takes once it is read."""

    @abstractmethod
    def coded(self, module: Module) -> Coded | None:
        """Take a module's tensors, unless they show that it was left unquantized."""
