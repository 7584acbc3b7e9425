"""Read `quantization_config`, or refuse its scheme by name."""

import reprlib
from collections.abc import Iterator

from pydantic import ValidationError

from lowering.errors import Fault, type_faults
from lowering.readers.quantized.awq import Awq
from lowering.readers.quantized.compressed_tensors import CompressedTensors
from lowering.readers.quantized.fp8 import Fp8
from lowering.readers.quantized.gptq import Gptq
from lowering.readers.quantized.scheme import Scheme
from lowering.text.files import Document

_KEY = "quantization_config"
_SCHEMES: dict[str, type[Scheme]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
}


def read_scheme(document: Document) -> tuple[Scheme | None, list[Fault]]:
    """Give a config's scheme, if it has one that we read, and its faults."""
    settings = document.get(_KEY)
    if settings is None or settings == {}:
        return None, []
    if not isinstance(settings, dict):
        return None, [Fault("is not an object", _KEY, reprlib.repr(settings))]
    method = _method(settings)
    if not isinstance(method, str) or method not in _SCHEMES:
        problem = f"this scheme is not supported; the supported ones are {', '.join(_SCHEMES)}"
        return None, [Fault(problem, _KEY, reprlib.repr(method))]
    try:
        return _SCHEMES[method].model_validate(settings), []
    except ValidationError as error:
        return None, list(_faults(error, method))


def _method(settings: Document) -> object:
    """Find the name that people know a scheme by. Without one, the settings stand for it."""
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    method = settings.get("quant_method", settings)
    return f"{method} {settings['quant_algo']}" if settings.get("quant_algo") else method


def _faults(error: ValidationError, method: str) -> Iterator[Fault]:
    faults = type_faults(error, lambda path: ".".join([_KEY, *path]))
    for fault, detail in zip(faults, error.errors(), strict=True):
        if detail["type"] == "extra_forbidden":
            yield fault._replace(problem=f"is not supported with {method}, and may change weights")
        elif detail["type"] == "literal_error":
            yield fault._replace(problem=f"is not supported, only {detail['ctx']['expected']}")
        elif detail["type"] == "missing":
            yield Fault(f"{fault.place} is missing")
        elif detail["type"] == "value_error":
            value = "" if isinstance(detail["input"], dict) else fault.value
            yield Fault(str(detail["ctx"]["error"]), fault.place, value)
        else:
            yield fault
