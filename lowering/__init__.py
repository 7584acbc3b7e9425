"""A compiler from decoder language models to ONNX."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowering.errors import LoweringError
    from lowering.exporting.exporter import build, export
    from lowering.model.spec import Spec
    from lowering.runtime.engine import session_options
    from lowering.runtime.session import Session
    from lowering.training.trainer import Trainer

__all__ = ["LoweringError", "Session", "Spec", "Trainer", "build", "export", "session_options"]

# ops/, passes/ and tools/ are installed inside this package. In a checkout they lie beside it.
if not Path(__file__).with_name("passes").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

# onnxruntime's official builds store a device id and upload events. They read this as they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Names load on first use, so that running a model does not wait for the compiler's imports.
_HOMES = {
    "LoweringError": "errors",
    "Session": "runtime.session",
    "Spec": "model.spec",
    "Trainer": "training.trainer",
    "build": "exporting.exporter",
    "export": "exporting.exporter",
    "session_options": "runtime.engine",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lowering' has no attribute {name!r}")
    return getattr(import_module(f"lowering.{_HOMES[name]}"), name)
