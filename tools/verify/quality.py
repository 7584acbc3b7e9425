"""How far the export's predictions are from the source's, end to end."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.tools.verify.probe import Probe
from lowering.tools.verify.report import Difference, Quality
from lowering.tools.verify.rounding import Floats


def measure_quality(
    logits: Iterable[tuple[Floats, Floats]], probe: Probe, greedy: list[int]
) -> Quality:
    """`logits` are the source's and the export's, for each token of the prompt and the steps."""
    following = probe.prompt[1:] + greedy
    rows = [_compare(*pair, token) for pair, token in zip(logits, following, strict=True)]
    errors, divergences, source_best, export_best, *losses = np.array(rows).T
    # Greedy tokens are the export's own choice, so they would flatter its perplexity.
    scored = (probe.text_tokens if probe.text_tokens > 1 else len(probe.prompt)) - 1
    source_perplexity, export_perplexity = (np.exp(loss[:scored].mean()) for loss in losses)

    # Up to the first difference, the source would have written these same tokens.
    choices = zip(greedy, source_best[len(probe.prompt) - 1 :], strict=True)
    differences = (
        Difference(step=step, export_token=ours, source_token=theirs)
        for step, (ours, theirs) in enumerate(choices)
        if ours != theirs
    )
    return Quality(
        largest_logit_error=errors.max(),
        mean_kl=divergences.mean(),
        largest_kl=divergences.max(),
        top1_agreement=(source_best == export_best).mean(),
        first_greedy_difference=next(differences, None),
        source_perplexity=source_perplexity,
        export_perplexity=export_perplexity,
    )


def _compare(source: Floats, export: Floats, following: int) -> list[float]:
    p, q = log_softmax(source), log_softmax(export)
    error, divergence = np.abs(export - source).max(), max(np.dot(np.exp(p), p - q), 0)
    return [error, divergence, int(p.argmax()), int(q.argmax()), -p[following], -q[following]]


def log_softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64)
    shifted -= shifted.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted
