"""Each library's signatures against the op records, and how a node reaches its kernel."""

import ctypes
import dataclasses
import inspect
import json
import subprocess
from pathlib import Path

import emulation
import numpy as np
import onnx
import onnxruntime
import pytest

from lowering.ops.catalog import OPS
from lowering.ops.library import library_path

KERNELS = Path(__file__).parents[2] / "ops" / "kernels"


def declared_by_kernels(library):
    function = ctypes.CDLL(str(library)).LoweringSignatures
    function.restype = ctypes.c_char_p
    signatures = json.loads(function())
    for attribute in (one for signature in signatures for one in signature["attributes"]):
        attribute["type"] = type(attribute["fallback"])
    return signatures


def declared_by_body(body, version, outputs):
    """An attribute is a parameter that is a number, and an optional input one with a default."""
    inputs, attributes = [], []
    for name, parameter in inspect.signature(body).parameters.items():
        kind, required = parameter.annotation, parameter.default is parameter.empty
        if kind in (int, float):
            fallback = 0 if required else pytest.approx(parameter.default)
            attributes.append(
                {"name": name, "required": required, "fallback": fallback, "type": kind}
            )
        else:
            inputs.append({"name": name, "optional": not required})
    named = {"op_type": body.__name__, "version": version}
    return named | {"outputs": outputs, "inputs": inputs, "attributes": attributes}


@pytest.mark.parametrize("library", ["cpu", "cuda", "emulated"])
def test_a_library_has_the_kernels_and_signatures_that_the_records_state(library):
    path = emulation.library() if library == "emulated" else library_path(library)
    if library == "cuda" and path is None:
        pytest.skip("lowering was installed without nvcc")
    provider = "cpu" if library == "cpu" else "cuda"
    signatures = declared_by_kernels(path)
    assert {one["op_type"] for one in signatures} == {
        name for name, op in OPS.items() if provider in op.kernels
    }
    for signature in signatures:
        op = OPS[signature["op_type"]]
        assert signature == declared_by_body(op.body, op.version, len(op.function().outputs))


@pytest.fixture(scope="module")
def echo_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("echo") / "libecho.so"
    sources = (
        Path(__file__).parent / "native/wide_op.cc",
        KERNELS / "library.cc",
        KERNELS / "call.cc",
    )
    options = "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-I", KERNELS
    subprocess.run(["c++", *options, *sources, "-o", path], check=True)
    return path


def echo(library, call):
    """Run one call. The model also holds bodies for versions 1 and 3, which negate `a`."""
    names = "abcdefghijkl"
    bodies = "".join(
        f'<domain: "ai.lowering", opset_import: ["": 24]> {name} (x) => (y) {{ y = Neg(x) }}'
        for name in ("Echo", "EchoV3")
    )
    model = onnx.parser.parse_model(
        f"""<ir_version: 11, opset_import: ["": 24, "ai.lowering": 1]>
        echo ({", ".join(f"float {name}" for name in names)}) => (float[] y)
        {{ y = ai.lowering.{call} }} {bodies}"""
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.register_custom_ops_library(str(library))
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, enable_fallback=False
    )
    feeds = {name: np.array(value, np.float32) for value, name in enumerate(names, 1)}
    return session.run(None, feeds)[0].tolist()


TEN = "a, b, c, d, e, f, g, h, i, j"


@pytest.mark.parametrize(
    ("call", "rest"),
    [
        (f"<m = 7> ({TEN})", [-1, -1, 7, 20, 30, 40, 50, 0.5, 0.25]),
        (f"<s = 2.0, m = 7, q = 0> ({TEN}, k, l)", [11, 12, 7, 20, 30, 40, 0, 0.5, 2]),
        (f'<m = 7> ({TEN}, "", l)', [-1, 12, 7, 20, 30, 40, 50, 0.5, 0.25]),
    ],
)
def test_a_kernel_gets_what_its_node_gives_and_defaults_for_the_rest(echo_library, call, rest):
    assert echo(echo_library, f"EchoV2 {call}") == [*range(1, 11), *rest]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("n = 1", "the attribute m, as an integer"),
        ("m = 1, n = 1.5", "the attribute n, as an integer"),
        ("m = 1, r = 1", "the attribute r, as a float"),
    ],
)
def test_a_missing_or_mistyped_attribute_is_refused_by_name(echo_library, attributes, message):
    with pytest.raises(Exception, match=message):
        echo(echo_library, f"EchoV2 <{attributes}> ({TEN})")


@pytest.mark.parametrize("op_type", ["Echo", "EchoV3"])
def test_a_node_of_another_version_runs_its_body_and_not_the_kernel(echo_library, op_type):
    assert echo(echo_library, f"{op_type} (a)") == -1


def test_an_op_cannot_change_its_version_and_keep_its_name():
    with pytest.raises(ValueError, match="Rotary does not say that its version is 2"):
        dataclasses.replace(OPS["Rotary"], version=2)


def test_optional_inputs_and_defaults_are_part_of_a_signature(echo_library):
    def EchoV2(
        a, b, c, d, e, f, g, h, i, j, k=None, l=None, *,  # noqa: E741
        m: int, n: int = 20, o: int = 30, p: int = 40, q: int = 50, r: float = 0.5, s: float = 0.25,
    ): ...  # fmt: skip

    assert declared_by_kernels(echo_library) == [declared_by_body(EchoV2, version=2, outputs=1)]
