"""A Config in the making from a GGUF file, whose settings lie in its keys and its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowering.passes.checks.validate_sizes import LIMITS
from lowering.readers.draft import Draft
from lowering.readers.gguf.header import StoredTensor
from lowering.readers.gguf.weights import PLAIN_TYPES


@dataclass(kw_only=True)
class GgufDraft(Draft):
    """A "name" is a key without the architecture's prefix."""

    architecture: str
    tensors: Mapping[str, StoredTensor]

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def has(self, name: str) -> bool:
        return self.key(name) in self.document

    def require(self, *names: str) -> None:
        self.refuse(*(f"{self.key(name)} is missing" for name in names if not self.has(name)))

    def rename(self, other: str, usual: str) -> None:
        """Accept another converter's name. One that contradicts the usual one stays unknown."""
        if self.has(other):
            value = self.document[self.key(other)]
            if self.document.setdefault(self.key(usual), value) == value:
                del self.document[self.key(other)]

    def for_each_block(self, name: str, kind: Any) -> list[Any] | None:
        """Read an array with an entry for each block. A fault gives None."""
        key, count = self.key(name), self.size("block_count")
        entries: list[Any] | None = self.parse(key, list[kind])
        if entries is None or len(entries) == count:
            return entries
        if count:
            self.refuse(f"{key} has {len(entries)} entries for {count} blocks")
        return None

    def for_each_pair(self, tensor_name: str) -> tuple[float, ...] | None:
        """Read a tensor with a number for each rotary pair. A fault gives None."""
        tensor = self.tensors[tensor_name]
        shape, kind = tensor.shape, tensor.kind
        if kind in PLAIN_TYPES and len(shape) == 1 and shape[0] <= LIMITS["head_width"]:
            return tuple(np.frombuffer(tensor.peek(), PLAIN_TYPES[kind]).tolist())
        self.refuse(
            f"tensor {tensor_name} ({kind.name}, {list(shape)}) is not a number for each pair"
        )
        return None

    def head_width(self) -> int | None:
        width, heads = self.size("model_width"), self.size("query_head_count")
        return self.size("head_width") or (width and heads and width // heads) or None
