"""Rows of tokens that grow together, and the cache that follows them."""

import numpy as np
from numpy.typing import NDArray

from lowering.passes.errors import LoweringError
from lowering.runtime.cache import Cache
from lowering.runtime.engine import Engine
from lowering.targets import SPARE_SLOTS

# A long prompt goes in chunks, which bounds the memory that its activations take. A GPU needs
# more tokens than a processor to be kept busy.
_CHUNK_TOKENS, _FEWEST_CHUNK_COLUMNS = {"cpu": 512, "cuda": 2048}, 32


class Batch:
    """The tokens are the truth: a cache that cannot be trusted is filled again from them."""

    def __init__(self, engine: Engine, rows: int) -> None:
        self._engine = engine
        self._cache = Cache(engine, rows)
        self.ids = self.mask = np.zeros((rows, 0), np.int64)
        self._cached = 0  # columns in the cache
        self._earliest = 0  # the fewest columns that the cache can be taken back to

    def feed(
        self, ids: NDArray[np.int64], mask: NDArray[np.int64], scored: int
    ) -> NDArray[np.float32]:
        """Append [rows, tokens], and return the logits of the last `scored` of them."""
        all_ids, all_mask = np.hstack([self.ids, ids]), np.hstack([self.mask, mask])
        limit = self._engine.manifest.spec.maximum_context
        if (longest := all_mask.sum(axis=1).max()) > limit:
            raise LoweringError(f"{longest} tokens do not fit in the model's context of {limit}")

        # If this run is interrupted, it may have overwritten a ring's older entries.
        start, total = self._cached, all_ids.shape[1]
        self._cached = 0 if self._engine.rings else start
        self._cache.reserve(total)
        step = max(_CHUNK_TOKENS[self._engine.provider] // len(ids), _FEWEST_CHUNK_COLUMNS)
        if self._engine.target.stock_ops and len(ids) > 1:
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
        self.ids, self.mask, self._cached = all_ids, all_mask, total
        if self._engine.rings:
            self._earliest = max(self._earliest if start else 0, total - SPARE_SLOTS)
        return result

    def rewind(self, columns: int) -> None:
        """Keep only the first `columns`."""
        self.ids, self.mask = self.ids[:, :columns], self.mask[:, :columns]
        self._cached = min(self._cached, columns) if columns >= self._earliest else 0

    def keep_rows(self, rows: list[int]) -> None:
        self.ids, self.mask = self.ids[rows], self.mask[rows]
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
        if self._engine.target.in_place_cache:
            inputs |= {"logit_count": np.array(scored), "tokens_to_follow": np.array(to_follow)}
        return self._cache.run(inputs, start, min(max(scored - to_follow, 0), end - start))
