"""`lowering refresh`."""

from lowering.paths import user_path
from lowering.tools.commands.options import Folder
from lowering.tools.commands.streams import tell


def refresh(folder: Folder) -> None:
    """Put this machine's kernel library in an export, for onnxruntime-genai to load."""
    from lowering.exporting.genai import refresh_library

    refresh_library(user_path(folder))
    tell(f"{folder} now holds this machine's kernel library.")
