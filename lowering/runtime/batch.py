"""Rows of tokens that grow together, and the cache that follows them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.runtime.cache import Cache
from lowering.runtime.engine import Engine

# A long prompt goes in chunks, which bounds the memory that its activations take. A GPU needs
# more tokens than a processor to be kept busy.
_CHUNK_TOKENS, _FEWEST_CHUNK_COLUMNS = {"cpu": 512, "cuda": 2048}, 32


class State(NamedTuple):
    ids: NDArray[np.int64]
    mask: NDArray[np.int64]
    cached: int = 0
    """How many columns the cache is known to hold."""
    earliest: int = 0
    """The fewest columns that the cache can be taken back to."""


class Batch:
    """The tokens are the truth: a cache that cannot be trusted is filled again from them.

    The state is only ever replaced whole, so an interrupt at any point leaves a true one.
    """

    def __init__(self, engine: Engine, rows: int) -> None:
        self._engine = engine
        self._has_rings = bool(engine.interface.rings)
        self._cache = Cache(engine, rows)
        self.state = State(*np.zeros((2, rows, 0), np.int64))

    def feed(
        self, ids: NDArray[np.int64], mask: NDArray[np.int64], scored: int
    ) -> NDArray[np.float32]:
        """Append [rows, tokens], and return the logits of the last `scored` of them."""
        before = self.state
        all_ids, all_mask = np.hstack([before.ids, ids]), np.hstack([before.mask, mask])
        limit = self._engine.interface.maximum_context
        if (longest := all_mask.sum(axis=1).max()) > limit:
            raise LoweringError(f"{longest} tokens do not fit in the model's context of {limit}")

        start, total = before.cached, all_ids.shape[1]
        self._cache.reserve(total)
        if self._has_rings:
            # If this run is interrupted, it may have overwritten a ring's older entries.
            self.state = State(before.ids, before.mask)
        step = max(_CHUNK_TOKENS[self._engine.provider] // len(ids), _FEWEST_CHUNK_COLUMNS)
        if len(ids) > 1 and not self._engine.interface.chunked_batches:
            step = total  # onnxruntime's own attention continues a batch only a token at a time
        logits = [
            self._run(all_ids, all_mask, past, min(past + step, total), scored)
            for past in range(start, total, step)
        ]
        result = logits[-1] if logits[-1].shape[1] == scored else np.concatenate(logits, axis=1)
        if not np.isfinite(result).all():
            wider = "bf16 or fp32" if self._engine.manifest.activations == "float16" else "fp32"
            raise LoweringError(
                f"{self._engine.folder}: the logits hold NaN or infinity; if the model's values "
                f"pass float16's 65504, export it with the precision {wider}"
            )
        earliest = max(before.earliest if start else 0, total - self._engine.interface.spare_slots)
        self.state = State(all_ids, all_mask, total, earliest if self._has_rings else 0)
        return result

    def rewind(self, columns: int) -> None:
        """Keep only the first `columns`."""
        ids, mask, cached, earliest = self.state
        cached = min(cached, columns) if columns >= earliest else 0
        self.state = State(ids[:, :columns], mask[:, :columns], cached, earliest)

    def keep_rows(self, rows: list[int]) -> None:
        """Drop the other rows. A batch is of no further use if this is interrupted."""
        self.state = self.state._replace(ids=self.state.ids[rows], mask=self.state.mask[rows])
        self._cache.keep_rows(rows)

    def _run(
        self, ids: NDArray[np.int64], mask: NDArray[np.int64], start: int, end: int, scored: int
    ) -> NDArray[np.float32]:
        to_follow = ids.shape[1] - end
        real_before = mask[:, :start].sum(axis=1, keepdims=True)
        inputs = {
            "input_ids": np.ascontiguousarray(ids[:, start:end]),
            "attention_mask": np.ascontiguousarray(mask[:, :end]),
            "position_ids": np.maximum(real_before + mask[:, start:end].cumsum(axis=1) - 1, 0),
        }
        if "logit_count" in self._engine.interface.inputs:
            inputs |= {"logit_count": np.array(scored), "tokens_to_follow": np.array(to_follow)}
        return self._cache.run(inputs, start, min(max(scored - to_follow, 0), end - start))
