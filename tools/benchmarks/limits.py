"""The fastest that this machine could run a model, from its measured rates."""

import json
import platform
import subprocess
from pathlib import Path

import onnx_ir as ir

import lowering
from lowering import ops
from lowering.graph.editing import nodes_of
from lowering.ops.cache.in_place import CACHED_ATTENTION
from lowering.ops.catalog import record_of
from lowering.ops.model.attention import ATTENTION
from lowering.ops.model.linear import LINEAR
from lowering.ops.standard import type_of
from lowering.ops.traits import attention_cost
from lowering.passes.caches.add_caches import add_in_place_caches
from lowering.passes.caches.trim_positions import needed_positions
from lowering.quantizer.graph_run import matrix_name
from lowering.readers.loading import stored_spec
from lowering.storage.manifest import MODEL_FILE, read_manifest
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


def highest(first: Rates, second: Rates) -> Rates:
    return {kind: max(first[kind], second[kind]) for kind in first}


def prompt_limit(folder: Path, tokens: int, precision: str, rates: Rates) -> float:
    """Tokens a second, on the positions that trimming leaves, with attention at the 16-bit rate."""
    model, seconds = _built(folder), 0.0
    add_in_place_caches(model, lambda graph: ir.DataType.FLOAT)
    for node, positions in needed_positions(model.graph, tokens).items():
        op, types = record_of(node), list(map(type_of, node.inputs))
        if op is LINEAR:
            seconds += positions * op.cost(*types).fixed / rates[precision]
        elif op in (ATTENTION, CACHED_ATTENTION):
            seen = min(node.attributes.get_int("window") or tokens, tokens - positions / 2)
            seconds += positions * seen * attention_cost(*types).per_context_token / rates["keep"]
    return tokens / seconds


def step_bytes(folder: Path, tokens: int, one_pass: bool = False) -> int:
    """Count the caches, and each matrix once for each of its products, or else only once."""
    stored = ir.load(folder / MODEL_FILE).graph.initializers
    names = list(map(matrix_name, nodes_of(_built(folder).graph, LINEAR)))
    tensors = (stored[name].const_value for name in (set(names) if one_pass else names))
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    for cache in read_manifest(folder).interface.caches:
        head = cache.head_width + 1 if cache.rounded else cache.head_width * _FLOAT16_BYTES
        size += 2 * cache.heads * head * min(cache.ring_window or tokens, tokens)
    return size


def _built(folder: Path) -> ir.Model:
    return lowering.build(stored_spec(folder, read_manifest(folder)))
