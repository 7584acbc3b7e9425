"""The tensors that stand for one matrix, such as `q_proj.qweight` and `q_proj.scales`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.readers.safetensors_header import CODE_TYPES, FLOAT_TYPES, type_name
from lowering.weights.lazy import Weight

_SCALE_TYPES = (*FLOAT_TYPES, "F8_E8M0")


@dataclass(frozen=True)
class Part:
    """One of a module's tensors, of a shape and type that have been checked."""

    label: str
    weight: Weight

    def whole(self) -> NDArray[Any]:
        return self.weight.whole() if self.weight.shape else self.weight.rows(0, 1)

    def scales(self) -> NDArray[np.float32]:
        scales = self.whole().astype(np.float32)
        if not np.isfinite(scales).all():
            self.refuse("holds NaN or infinity")
        return scales

    def group_numbers(self, count: int) -> NDArray[Any]:
        numbers = self.whole()
        if len(outside := numbers[(numbers < 0) | (numbers >= count)]):
            self.refuse(f"names group {outside[0]}, and the groups are 0 to {count - 1}")
        return numbers

    def refuse(self, problem: str) -> NoReturn:
        raise LoweringError(f"{self.label} {problem}")


@dataclass(frozen=True)
class Module:
    origin: str
    name: str
    shape: tuple[int, int]
    """[out, in], as the spec implies."""
    is_embedding: bool
    untaken: dict[str, Weight]
    """The checkpoint's tensors. `take` removes them, so that what is left over can be refused."""

    @property
    def spellings(self) -> tuple[str, ...]:
        """The names that a config may know it by. transformers renames a multimodal model's."""
        _, found, inner = self.name.partition("language_model.")
        inner = inner.removeprefix("model.")
        renamed = inner if inner == "lm_head" else f"model.language_model.{inner}"
        return (self.name, renamed) if found else (self.name,)

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.untaken

    def has_codes(self, part: str) -> bool:
        """Whether the tensor is there, in a type that no unquantized weight has."""
        return self.type_of(part) in CODE_TYPES

    def type_of(self, part: str) -> str | None:
        return type_name(self.untaken[f"{self.name}.{part}"].dtype) if self.has(part) else None

    def take(self, part: str, types: Collection[str], *shapes: tuple[int, ...]) -> Part:
        """Take a tensor that must have one of these types, and one of these shapes."""
        if (found := self.type_of(part)) is None:
            self.refuse(part, "is missing")
        if found not in types:
            self.refuse(part, f"has type {found}, not {' or '.join(types)}")
        weight = self.untaken.pop(f"{self.name}.{part}")
        if weight.shape not in shapes:
            expected = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            self.refuse(part, f"has shape {list(weight.shape)}, expected {expected}")
        return Part(self._label(part), weight)

    def take_scales(self, part: str, *shapes: tuple[int, ...]) -> Part:
        return self.take(part, _SCALE_TYPES, *shapes)

    def refuse(self, part: str, problem: str) -> NoReturn:
        raise LoweringError(f"{self._label(part)} {problem}")

    def _label(self, part: str) -> str:
        return f"{self.origin}: tensor {self.name}.{part}"
