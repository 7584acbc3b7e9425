"""The fastest that this machine could run a model, from its measured rates."""

import json
import platform
import subprocess
from collections import defaultdict
from pathlib import Path

import lowering
from lowering import ops
from lowering.model.spec import BaseSpec
from lowering.ops.catalog import record_of
from lowering.ops.model.attention import ATTENTION
from lowering.ops.standard import attributes_of, type_of
from lowering.ops.traits import total
from lowering.storage.manifest import WEIGHTS_FILE, read_manifest
from lowering.tools.measuring.timing import Rates

_FLOAT16_BYTES = 2


def measure_rates(work: Path, threads: int) -> Rates:
    """Bytes read a second, and operations a second in float32 and at each precision."""
    program, kernels = work / "limits", Path(ops.__file__).with_name("kernels")
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    source = Path(__file__).with_suffix(".cc")
    flags = ["-std=c++20", "-O2", native, "-ffp-contract=fast", "-pthread", f"-I{kernels}"]
    subprocess.run(["c++", *flags, source, "-o", program], check=True)
    rates: Rates = json.loads(subprocess.check_output([program, str(threads)]))
    return rates


def prompt_limit(spec: BaseSpec, tokens: int, precision: str, rates: Rates) -> float:
    """Tokens a second, on the positions that trimming leaves, with attention at the 16-bit rate."""
    visits = defaultdict(list)
    for node in lowering.build(spec).graph:
        if "block" in node.metadata_props and (op := record_of(node)):
            cost = op.cost(*map(type_of, node.inputs), **attributes_of(node))
            visits[tuple(node.metadata_props.values())].append((op, cost))
    seconds, positions = 0.0, 1
    for costs, window in reversed(
        list(zip(visits.values(), spec.decoder().windows(), strict=True))
    ):
        products = total(cost for op, cost in costs if op.matrices).fixed
        attention = total(cost for op, cost in costs if op is ATTENTION)
        attending = attention.fixed + attention.per_context_token * (tokens - positions / 2)
        seconds += positions * (products / rates[precision] + attending / rates["keep"])
        positions = min(positions + (window or tokens) - 1, tokens)
    return tokens / seconds


def step_bytes(folder: Path, tokens: int) -> int:
    """Give an export's weights and caches. With one loop and a tied head, a step reads them all."""
    size = (folder / WEIGHTS_FILE).stat().st_size
    for cache in read_manifest(folder).interface.caches:
        head = cache.head_width + 1 if cache.rounded else cache.head_width * _FLOAT16_BYTES
        size += 2 * cache.heads * head * min(cache.ring_window or tokens, tokens)
    return size
