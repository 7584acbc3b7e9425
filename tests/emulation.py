"""The CUDA kernels' own source, built for the processor by tests/cuda/emulation."""

import dataclasses
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import onnxruntime

import lowering

_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def library():
    """LOWERING_EMULATION names one that is built already."""
    if built := os.environ.get("LOWERING_EMULATION"):
        return Path(built)
    source, build = Path(__file__).parent / "cuda" / "emulation", _FOLDER.name
    subprocess.run(["cmake", "-S", source, "-B", build], check=True)
    subprocess.run(["cmake", "--build", build, "--parallel", "2"], check=True)
    return Path(build) / "liblowering_emulated.so"


def session_options():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(str(library()))
    return options


def session(folder):
    """A `cuda` export with our ops on those kernels, and onnxruntime's on its CPU ones."""
    opened = lowering.Session(folder, threads=1)
    inference = onnxruntime.InferenceSession(
        folder / "model.onnx", session_options(), ["CPUExecutionProvider"]
    )
    opened.engine = dataclasses.replace(opened.engine, inference=inference, kernels=True)
    return opened
