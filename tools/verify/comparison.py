"""Walk a traced run from the embedding to the logits, beside the reference."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from lowering.tools.verify.activation_store import ActivationStore
from lowering.tools.verify.arithmetic import FEWEST_FOR_MEDIAN, Errors, judge, measure
from lowering.tools.verify.operations import runs
from lowering.tools.verify.probe import Probe
from lowering.tools.verify.products import judge_magnification
from lowering.tools.verify.reference import Reference, Stage
from lowering.tools.verify.report import Check, Place
from lowering.tools.verify.rounding import Floats, Rounding
from lowering.tools.verify.tracing import EMBEDDED, LOGITS, TRIMMED_LOGITS
from lowering.tools.verify.window_edge import Edge, check_edge

LOGIT_ROWS = 128


@dataclass
class Comparison:
    """Call the methods in the order that they stand in, and `block` in the model's order."""

    decoded: Reference
    """The source's model, on the export's weights."""
    rounding: Rounding
    probe: Probe
    store: ActivationStore
    _streams: list[str] = field(default_factory=lambda: [EMBEDDED])
    """The names of the residual stream so far."""
    _noises: list[NDArray[np.float64]] = field(default_factory=list)
    _magnifications: dict[str, list[NDArray[np.float64]]] = field(default_factory=dict)
    """For each matrix of the stage that is being judged, and each of its tokens."""

    def embedding(self, ids: list[int]) -> Check:
        exact, rounded = (twin.embed(ids) for twin in self._twins())
        errors = measure(self.store.read(EMBEDDED), exact, rounded)
        if not self.decoded.decoder.head.tied:
            # No product reads this table, and its columns matter alike.
            self._watch("token_embedding.weight", np.ones_like(exact[:1]))
        return self._judge("the embedding", None, errors)

    def block(self, ids: list[int], place: Place) -> tuple[Check, Edge | None]:
        number, actual = len(self._streams) - 1, self.store.read(place.output)
        true, noisy = (Stage(twin, number, ids, self._stream) for twin in self._twins())
        exact, rounded = (stage.output(stage.window) for stage in (true, noisy))
        check = self._judge(str(place), place, measure(actual, exact, rounded, before=true.input))
        edge = check_edge(true, place, exact, actual)
        self._magnifications.clear()  # the edge's products are no stage's
        self._streams.append(place.output)
        return check, edge

    def head(self) -> Check:
        x, pieces = self._stream(-1), []
        for run in runs(len(x), LOGIT_ROWS):
            exact, rounded = (twin.logits(x[run]) for twin in self._twins())
            errors = measure(self.store.read(LOGITS, run), exact, rounded)
            pieces.append([errors.measured, errors.noise])
        return self._judge("the final norm and head", None, Errors(*np.hstack(pieces)))

    def trimming(self) -> Check:
        """Two true runs may round differently, so each stage's noise can come between them."""
        last = len(self.probe.prompt) - 1
        full = self.store.read(LOGITS, slice(last, last + 1 + self.probe.steps))
        gaps = measure(self.store.read(TRIMMED_LOGITS), full, full).measured
        errors = Errors(np.pad(gaps, (last, 0)), np.sqrt(np.square(self._noises).sum(axis=0)))
        # What trimming spoils is felt most just after the prompt.
        parts = {"early step": slice(last, last + FEWEST_FOR_MEDIAN), "step": slice(last, None)}
        return judge("the trimmed run", None, errors, parts)

    def _twins(self) -> tuple[Reference, Reference]:
        decoder, math = self.decoded.decoder, self.decoded.math
        exact, rounded = replace(math, watch=self._watch), replace(math, rounding=self.rounding)
        return Reference(decoder, exact), Reference(decoder, rounded)

    def _stream(self, number: int) -> Floats:
        return self.store.read(self._streams[number])

    def _watch(self, matrix: str, x: Floats) -> None:
        if product := self.decoded.math.products.get(matrix):
            self._magnifications.setdefault(matrix, []).append(product.magnification(x))

    def _judge(self, subject: str, place: Place | None, errors: Errors) -> Check:
        self._noises.append(errors.noise)
        prompt = len(self.probe.prompt)
        parts = {"prompt token": slice(prompt), "cached step": slice(prompt, None)}
        checks = [judge(subject, place, errors, parts)]
        while self._magnifications:
            matrix, pieces = self._magnifications.popitem()
            checks.append(judge_magnification(matrix, place, np.concatenate(pieces)))
        return max(checks, key=lambda check: check.share)
