"""The `lowering` and `export-onnx` commands.

Each command imports what it needs when it runs, so that none waits for another's imports.
"""

import signal
import sys
import warnings

import typer

from lowering.errors import LoweringError
from lowering.tools.commands.bench import bench
from lowering.tools.commands.check import check
from lowering.tools.commands.export import export
from lowering.tools.commands.refresh import refresh
from lowering.tools.commands.run import run
from lowering.tools.commands.streams import guarded_streams, tell
from lowering.tools.commands.verify import verify
from lowering.tools.commands.view import view

_REFUSED = 2


def main() -> None:
    app = _application("Compile decoder language models to ONNX, and run them.")
    for command in (export, check, run, verify, bench, view, refresh):
        app.command()(command)
    _start(app)


def export_main() -> None:
    app = _application()
    app.command()(export)
    _start(app)


def _application(summary: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=summary, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
    )


def _start(app: typer.Typer) -> None:
    warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
    # Exiting, unlike being killed, lets an export remove its unfinished files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with guarded_streams():
        try:
            app()
        except (LoweringError, MemoryError) as error:
            for fault in str(error).splitlines() or ["out of memory"]:
                tell(f"error: {fault}")
            sys.exit(_REFUSED)
