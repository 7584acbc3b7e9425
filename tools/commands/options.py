"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lowering import choices

Source = Annotated[
    str,
    Argument(
        metavar="SOURCE",
        help="A checkpoint or LoRA adapter (a folder or hub id), a GGUF file, or a lone config.",
    ),
]
Revision = Annotated[
    str | None,
    Option(metavar="R", show_default="main", help="A branch, tag or commit of a hub id."),
]
Loops = Annotated[
    int | None,
    Option(metavar="N", show_default="the config's", help="How often Dory's middle blocks run."),
]
Folder = Annotated[Path, Argument(metavar="DIR", help="A folder made by export-onnx.")]
WindowPolicy = Annotated[
    choices.WindowPolicy,
    Option(help="What to do with a window shorter than the context: compute it, or refuse."),
]
Provider = Annotated[
    str | None, Option(show_default="the export's own", help="Where to run: cpu or cuda.")
]
Threads = Annotated[int | None, Option(show_default="one for each core", help="Threads to use.")]
