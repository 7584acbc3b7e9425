"""A model of a single node, to run an op by its kernel or by its body."""

import kernel_host
import numpy as np
import onnx_ir as ir
import onnxruntime

import lowering
from lowering.ops.catalog import embed_bodies, one_node_model
from lowering.ops.record import DOMAIN, Case, Type


def types_of(arrays):
    return [Type(ir.DataType.from_numpy(array.dtype), array.shape) for array in arrays]


def output_types(op, case):
    types = op.rule(*types_of(case.inputs), **case.attributes)
    return types if isinstance(types, list) else [types]


def one_op_session(op, case, kernels, output_dtypes=None, kernel_options=None):
    """No shapes are declared, so that only the kernel or the body checks them."""
    dtypes = output_dtypes or [t.dtype for t in output_types(op, case)]
    model = one_node_model(DOMAIN, op.name, case.inputs, case.attributes, dtypes)
    if not kernels:  # with no body in the model, nothing but a kernel can run it
        embed_bodies(model)
    options = (
        (kernel_options or lowering.session_options()) if kernels else onnxruntime.SessionOptions()
    )
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4
    serialized = ir.to_proto(model).SerializeToString()
    return onnxruntime.InferenceSession(serialized, options, enable_fallback=False)


def run_op(op, case, kernels, output_dtypes=None):
    if kernels and kernel_host.COMMAND:
        return kernel_host.run_op(op, case)
    feeds = {f"in{i}": value_of(array) for i, array in enumerate(case.inputs)}
    session = one_op_session(op, case, kernels, output_dtypes)
    return [value.numpy() for value in session.run_with_ort_values(None, feeds)]


def value_of(array):
    if not array.flags.c_contiguous:
        array = array.copy()
    element_type = ir.DataType.from_numpy(array.dtype).value
    raw = array.view("uint16") if array.dtype.name == "bfloat16" else array
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(raw, element_type)


def damaged(case, random):
    """The case with one input resized or of another rank, or with one attribute changed."""
    inputs, attributes = list(case.inputs), dict(case.attributes)
    counts = [name for name, value in attributes.items() if isinstance(value, int)]
    if counts and random.random() < 0.3:
        attributes[random.choice(counts)] = int(random.choice([-1, 0, 3, 33, 1 << 40, -(1 << 63)]))
        return Case(inputs, attributes)
    index = random.integers(len(inputs))
    shape = list(inputs[index].shape)
    if not shape or random.random() < 0.2:
        shape.insert(0, 1)
    else:
        axis = random.integers(len(shape))
        shape[axis] = random.choice([0, 1, shape[axis] // 2, shape[axis] + 1, 2 * shape[axis]])
    inputs[index] = np.resize(inputs[index], shape)
    return Case(inputs, attributes)
