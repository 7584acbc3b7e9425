"""Walk a traced run from the embedding to the logits, beside the reference."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from lowering.model.decoder import Visit
from lowering.tools.verify.activation_store import ActivationStore
from lowering.tools.verify.arithmetic import FEWEST_FOR_MEDIAN, Errors, judge, measure
from lowering.tools.verify.probe import Probe
from lowering.tools.verify.products import judge_magnification
from lowering.tools.verify.reference import Reference, runs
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
    _latest: str = EMBEDDED
    _first_inputs: dict[int, str] = field(default_factory=dict)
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

    def block(self, visit: Visit) -> tuple[Check, Edge | None]:
        place = Place(visit.loop, visit.block)
        given, actual = self.store.read(self._latest), self.store.read(place.output)
        first_input = self.store.read(self._first_inputs.setdefault(visit.block, self._latest))
        self._latest = place.output
        x = self.decoded.enter(given, visit)
        exact, rounded = (
            twin.block(twin.enter(given, visit), *place, first_input) for twin in self._twins()
        )
        check = self._judge(str(place), place, measure(actual, exact, rounded, before=x))
        return check, check_edge(self.decoded, place, x, first_input, exact, actual)

    def head(self) -> Check:
        x, pieces = self.store.read(self._latest), []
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
        exact = replace(self.decoded, watch=self._watch)
        return exact, replace(self.decoded, rounding=self.rounding)

    def _watch(self, matrix: str, x: Floats) -> None:
        if product := self.decoded.products.get(matrix):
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
