"""`lowering view`."""

import gc
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lowering.choices import Precision, TargetName
from lowering.errors import LoweringError
from lowering.paths import user_path
from lowering.tools.commands.options import Revision
from lowering.tools.commands.streams import tell


def view(
    source: Annotated[
        str, Argument(metavar="SOURCE|DIR", help="A config, a checkpoint or an export's folder.")
    ],
    out: Annotated[
        Path,
        Option("-o", "--output", metavar="FILE", help="An .html, .svg, .dot or .graphml file."),
    ],
    target: Annotated[
        TargetName | None, Option(show_default="cpu", help="The target whose passes to show.")
    ] = None,
    precision: Annotated[
        Precision | None, Option(show_default="keep", help="How weights would be stored.")
    ] = None,
    block: Annotated[
        int | None, Option(metavar="N", help="For .svg and .dot: draw this block's nodes.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Replace FILE even if this command did not write it.")
    ] = False,
    revision: Revision = None,
) -> None:
    """Draw a model's architecture, its blocks and what each pass does."""
    # All that is made here lives until the exit, so collections would only search it in vain.
    gc.disable()
    from lowering.tools.viewer.formats import check_format, write_view
    from lowering.tools.viewer.output_file import check_replaceable
    from lowering.tools.viewer.viewed_model import open_viewed_model

    out = user_path(out)
    check_format(out, block)
    check_replaceable(out, force)
    viewed = open_viewed_model(source, target, precision, revision)
    write_view(viewed, out, block, force)
    gc.freeze()
    tell(f"Wrote {out}.")
    if viewed.faults:
        raise LoweringError("\n".join(viewed.faults))
