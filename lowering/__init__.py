"""A compiler from decoder language models to ONNX."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowering.exporter import build, export
    from lowering.passes.errors import LoweringError
    from lowering.runtime.engine import session_options
    from lowering.runtime.session import Session
    from lowering.spec import Spec
    from lowering.training.trainer import Trainer

__all__ = ["LoweringError", "Session", "Spec", "Trainer", "build", "export", "session_options"]

# onnxruntime's official builds store a device id and upload events. They read this as they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Names load on first use, so that running a model does not wait for the compiler's imports.
_HOMES = {
    "LoweringError": "passes.errors",
    "Session": "runtime.session",
    "Spec": "spec",
    "Trainer": "training.trainer",
    "build": "exporter",
    "export": "exporter",
    "session_options": "runtime.engine",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lowering' has no attribute {name!r}")
    return getattr(import_module(f"lowering.{_HOMES[name]}"), name)
