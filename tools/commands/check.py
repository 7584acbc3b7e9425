"""`lowering check`."""

from collections.abc import Iterator

from lowering.model.spec import Spec, is_matrix
from lowering.targets.target import SPARE_SLOTS
from lowering.tools.commands.options import Revision, Source, WindowPolicy


def check(source: Source, window_policy: WindowPolicy = "exact", revision: Revision = None) -> None:
    """Validate a config or a checkpoint, and print its shape, size and cache cost."""
    from lowering.passes.caches.choose_cache_type import cache_type
    from lowering.readers.loading import open_source, source_weights

    opened, spec = open_source(source, window_policy, revision)
    value_bytes = opened.config.weight_type.itemsize
    if opened.tensors is None or opened.remote:
        size, tensors = spec.parameter_count() * value_bytes, "not read"
    else:
        weights = source_weights(opened, spec)
        size, tensors = sum(weight.nbytes for weight in weights.values()), "all accounted for"
        matrices = [weight for name, weight in weights.items() if is_matrix(name)]
        value_bytes = int(cache_type(matrices, weights).itemsize)
    for label, text in _summary(spec, size, tensors, value_bytes):
        print(f"{label:<14}{text}")


def _summary(spec: Spec, size: int, tensors: str, value_bytes: int) -> Iterator[tuple[str, str]]:
    from rich.filesize import decimal

    windows = spec.windows()
    windowed = [window for window in windows if window]
    loops = f", run {spec.loop_count} times" if spec.loop_count > 1 else ""
    yield "architecture", spec.architecture
    yield "blocks", f"{spec.block_count}{loops}"
    yield "width", f"{spec.model_width}, feed-forward {spec.feed_forward_width}"
    heads = f"{spec.query_head_count} query and {spec.key_value_head_count} key/value"
    yield "heads", f"{heads}, of width {spec.width_per_head}"
    yield "vocabulary", f"{spec.vocabulary_size}{', tied' if spec.tied_embeddings else ''}"
    yield "context", str(spec.maximum_context)
    if windowed:
        yield "window", f"{windowed[0]}, in {len(windowed)} of {len(windows)} layers"
    yield "parameters", f"{spec.parameter_count():,} ({decimal(size)})"
    yield "tensors", f"{len(spec.weight_shapes())}, {tensors}"

    slot = spec.slot_bytes(value_bytes)
    per_token = slot * (len(windows) - len(windowed))
    rings = slot * sum(window + SPARE_SLOTS for window in windowed)
    parts = [f"{decimal(per_token)} a token"] * bool(per_token)
    parts += [f"{decimal(rings)} for the windows"] * bool(rings)
    full = decimal(per_token * spec.maximum_context + rings)
    yield "cache", f"{' and '.join(parts)}; {full} at the full context"
