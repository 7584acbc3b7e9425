"""Small models that many tests share."""

import dataclasses
import json
from functools import partial
from pathlib import Path

import dry_gpu
import emulation
import gpu
import numpy as np
from safetensors.numpy import save_file

import lowering
from lowering.model.random_weights import random_weights
from lowering.tools.verify.reference import Reference, Stage
from lowering.weights.lazy import FLOAT32

PARITY = Path(__file__).parent / "parity"


def _has_cuda():
    try:
        lowering.session_options("cuda")
    except lowering.LoweringError:
        return False
    return True


HAS_CUDA = _has_cuda()
HAS_GPU = gpu.found(HAS_CUDA and not dry_gpu.PRESENT)

_session = partial(lowering.Session, threads=1)
RUNTIMES = {
    "cpu": ("cpu", _session),
    "cpu-bodies": ("cpu", partial(_session, kernels=False)),
    "cuda-bodies": ("cuda", _session),
    "cuda-emulated": ("cuda", emulation.session),
    **({"cuda-gpu": ("cuda", partial(_session, provider="cuda"))} if HAS_GPU else {}),
    "ort": ("ort", _session),
    "onnx": ("onnx", _session),
}
"""Each way to run a model: its target, and what opens its folder."""

DENSE = lowering.Spec(
    vocabulary_size=97,
    maximum_context=2048,
    model_width=64,
    query_head_count=4,
    key_value_head_count=2,
    block_count=2,
    feed_forward_width=96,
)
WINDOWED = dataclasses.replace(DENSE, architecture="mistral", sliding_window=5)
LOOPED = dataclasses.replace(DENSE, architecture="iquestloopcoder", loop_count=2, loop_window=7)


def expected(name):
    with np.load(PARITY / name / "expected.npz") as results:
        return results["input_ids"], results["logits"]


def reference_logits(decoder, operations, ids):
    """From the NumPy reference that `verify` uses."""
    reference = Reference(decoder, operations)
    streams = [reference.embed(ids)]
    for number in range(len(reference.visits)):
        stage = Stage(reference, number, ids, streams.__getitem__)
        streams.append(stage.output(stage.window))
    return reference.logits(streams[-1])


def drawn(spec, seed=0, dtype=FLOAT32):
    return {
        name: weight.whole() for name, weight in random_weights(spec.decoder(), seed, dtype).items()
    }


def save_checkpoint(folder, spec, weights):
    folder.mkdir(parents=True)
    (folder / "spec.json").write_text(json.dumps(dataclasses.asdict(spec)))
    save_file(weights, folder / "model.safetensors")
    return folder
