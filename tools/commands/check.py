"""`lowering check`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lowering.tools.commands.options import Loops, Revision, Source, WindowPolicy

if TYPE_CHECKING:
    from lowering.model.decoder import Decoder

_SEPARATORS = {"heads": "; "}


def check(
    source: Source,
    window_policy: WindowPolicy = "exact",
    revision: Revision = None,
    loops: Loops = None,
) -> None:
    """Validate a config or a checkpoint, and print its shape, size and cache cost."""
    from rich.filesize import decimal

    from lowering.passes.caches.choose_cache_type import cache_type
    from lowering.readers.loading import open_source, source_weights

    opened, spec = open_source(source, window_policy, revision, loops)
    decoder, value_bytes = spec.decoder(), opened.config.weight_type.itemsize
    if opened.tensors is None or opened.remote:
        size, tensors = decoder.parameter_count() * value_bytes, "not read"
        if scheme := opened.config.scheme:
            blocks = (one for one in decoder.parameters.values() if one.block is not None)
            coded = sum(math.prod(one.shape) for one in blocks if one.role.is_matrix)
            size += int(coded * (scheme.estimated_bits() / 8 - value_bytes))
            value_bytes = 4 if scheme.estimated_bits() == 32 else 2
    else:
        weights = source_weights(opened, spec)
        size, tensors = sum(weight.nbytes for weight in weights.values()), "all accounted for"
        by_role = ((one.role, weights[name]) for name, one in decoder.parameters.items())
        value_bytes = int(cache_type(by_role).itemsize)
    for heading, text in (
        *_shape(decoder),
        ("parameters", f"{decoder.parameter_count():,} ({decimal(size)})"),
        ("tensors", f"{len(decoder.parameters)}, {tensors}"),
        ("cache", _cache_cost(decoder, value_bytes)),
    ):
        print(f"{heading:<14}{text}")


def _shape(decoder: "Decoder") -> Iterator[tuple[str, str]]:
    from lowering.model.parts.norm import Norm

    looped = len({visit.block for visit in decoder.visits() if visit.loop})
    which = "" if looped == len(decoder.blocks) else f"of which {looped} "
    loops = f", {which}run {decoder.loop_count} times" if looped else ""
    yield "architecture", decoder.architecture
    yield "blocks", f"{len(decoder.blocks)}{loops}"

    facts = defaultdict(list)
    for heading, text in dict.fromkeys(fact for part in decoder.parts() for fact in part.facts()):
        facts[heading].append(text)
    for loop in decoder.schedule[1:2]:
        if isinstance(loop.before, Norm):
            facts["between loops"].append("the final norm")
    yield from (
        (heading, _SEPARATORS.get(heading, ", ").join(all_of)) for heading, all_of in facts.items()
    )

    yield "context", str(decoder.maximum_context)
    windows = decoder.windows()
    if windowed := [window for window in windows if window]:
        yield "window", f"{windowed[0]}, in {len(windowed)} of {len(windows)} layers"


def _cache_cost(decoder: "Decoder", value_bytes: int) -> str:
    from rich.filesize import decimal

    from lowering.targets.target import SPARE_SLOTS

    slots = [(cache.slot_values * value_bytes, cache.window) for cache in decoder.caches()]
    per_token = sum(slot for slot, window in slots if not window)
    rings = sum(slot * (window + SPARE_SLOTS) for slot, window in slots if window)
    costs = [f"{decimal(per_token)} a token"] * bool(per_token)
    costs += [f"{decimal(rings)} for the windows"] * bool(rings)
    full = decimal(per_token * decoder.maximum_context + rings)
    return f"{' and '.join(costs)}; {full} at the full context"
