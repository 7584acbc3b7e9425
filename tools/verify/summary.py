"""A report, as text for people."""

from collections.abc import Iterator

from lowering.tools.verify.report import Check, Coverage, Quality, Report

_MOST_FAULTS_SHOWN = 12


def summary(report: Report) -> str:
    return "\n".join(f"{label:<14}{text}" for label, text in _lines(report))


def _lines(report: Report) -> Iterator[tuple[str, str]]:
    if report.coverage:
        yield from _coverage(report.coverage)
    for label, checks in (("weights", report.weights), ("arithmetic", report.arithmetic)):
        if checks:
            yield label, _checks(checks)
    if report.quality:
        yield from _quality(report.quality)
    told = {fault.message for fault in report.faults}
    yield from (("damaged", damage) for damage in report.damaged_files if damage not in told)
    yield from (("note", note) for note in report.notes)
    faults = sorted(report.faults, key=lambda fault: fault.place != report.first_wrong)
    yield from (("fault", fault.message) for fault in faults[:_MOST_FAULTS_SHOWN])
    if len(faults) > _MOST_FAULTS_SHOWN:
        yield "fault", f"and {len(faults) - _MOST_FAULTS_SHOWN} more; --json lists them all"
    if report.passed:
        yield "passed", "the export computes the source's model"
    elif report.first_wrong:
        yield "FAILED", f"the first block that departs is {report.first_wrong}"
    else:
        yield "FAILED", "the export is not the source's model"


def _coverage(coverage: Coverage) -> Iterator[tuple[str, str]]:
    kinds = {"of text": coverage.text_tokens}
    kinds["seeded"] = coverage.prompt_tokens - coverage.text_tokens
    prompt = " and ".join(f"{count} {kind}" for kind, count in kinds.items() if count)
    yield "tokens", f"{prompt}, then {coverage.cached_steps} cached steps"
    if switch := coverage.rope_switch:
        sides = "up to", "past"
        checked, other = sides[::-1] if coverage.prompt_tokens > switch else sides
        yield "rope", f"as {checked} {switch} tokens; --tokens can choose a length {other} that"
    for window in coverage.windows:
        reach = "passed" if window.passed else "NOT passed by the prompt"
        edge = f"its exact length was measured in {window.resolved} of {window.blocks} blocks"
        yield "window", f"{window.length}, {reach}; {edge}"


def _checks(checks: list[Check]) -> str:
    worst = max(checks, key=lambda check: check.share)
    if worst.share > 1:
        return f"{sum(check.share > 1 for check in checks)} of {len(checks)} checks fail"
    if worst.share == 0:
        return f"all {len(checks)} are exact"
    return f"all {len(checks)} checks pass; {worst.subject} uses {worst.share:.0%} of its bound"


def _quality(quality: Quality) -> Iterator[tuple[str, str]]:
    yield "logit error", f"{quality.largest_logit_error:.3g} at most"
    yield "KL", f"{quality.mean_kl:.3g} on average, {quality.largest_kl:.3g} at most"
    yield "top-1", f"{quality.top1_agreement:.1%} agree"
    if parting := quality.first_greedy_difference:
        tokens = f"id {parting.export_token}, where the source has {parting.source_token}"
        yield "greedy text", f"first differs at new token {parting.step}: {tokens}"
    else:
        yield "greedy text", "the same"
    perplexities = f"{quality.source_perplexity:.6g} source, {quality.export_perplexity:.6g} export"
    yield "perplexity", perplexities
