"""`lowering refresh`."""

import sys

from lowering.tools.commands.options import Folder


def refresh(folder: Folder) -> None:
    """Put this machine's kernel library in an export, for onnxruntime-genai to load."""
    from lowering.genai import refresh_library

    refresh_library(folder)
    print(f"{folder} now holds this machine's kernel library.", file=sys.stderr)
