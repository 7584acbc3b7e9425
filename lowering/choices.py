"""The options that steer an export. They stand apart so that commands can list them cheaply."""

from typing import Any, Literal, get_args

from lowering.errors import LoweringError

TargetName = Literal["cpu", "cuda", "ort", "onnx"]
Provider = Literal["cpu", "cuda"]
Precision = Literal["keep", "fp32", "fp16", "bf16", "int8", "int4"]
WindowPolicy = Literal["exact", "reject"]


def check_choice(option: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise LoweringError(f"{option} {value!r} is not one of {', '.join(get_args(choices))}")
