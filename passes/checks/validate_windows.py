"""Windows are well formed, and allowed by the window policy."""

from collections.abc import Iterator

from lowering.choices import WindowPolicy
from lowering.errors import Fault
from lowering.passes.checks.settings import Settings


def validate_windows(settings: Settings, policy: WindowPolicy) -> Iterator[Fault]:
    fault, values = settings.fault, settings.values
    looped = (settings.size("loop_count") or 1) > 1
    windowed_blocks = values.get("windowed_blocks")
    in_use = {"sliding_window": windowed_blocks != (), "loop_window": looped}

    context = settings.size("maximum_context")
    for field, used in in_use.items():
        if (window := values.get(field)) is None:
            continue
        if window <= 0:
            yield fault(f"{{{field}}} is not positive")
        elif policy == "reject" and used and context and window < context:
            yield fault(
                f"{{{field}}} is shorter than {{maximum_context}}, which the window "
                "policy 'reject' refuses; the policy 'exact' computes it as a window"
            )

    if looped and values.get("loop_window", 0) is None:
        yield fault("{loop_count} needs a {loop_window:name}")
    if looped and settings.size("loop_window") and settings.size("sliding_window"):
        yield fault("{sliding_window} has no defined meaning with {loop_count}")

    if windowed_blocks:
        if values.get("sliding_window", 0) is None:
            yield fault("{windowed_blocks:name} needs a {sliding_window:name}")
        count = settings.size("block_count")
        if count and not all(0 <= block < count for block in windowed_blocks):
            yield fault("{windowed_blocks} names a block outside {block_count}")
