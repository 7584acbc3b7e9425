"""`lowering view`."""

import gc
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lowering.passes.choices import Precision
from lowering.passes.errors import LoweringError
from lowering.targets import TargetName
from lowering.tools.commands.options import Revision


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
    revision: Revision = None,
) -> None:
    """Draw a model's architecture, its blocks and what each pass does."""
    # All that is made here lives until the exit, so collections would only search it in vain.
    gc.disable()
    from lowering.tools.viewer.formats import check_format, write_view
    from lowering.tools.viewer.subject import open_subject

    check_format(out, block)
    subject = open_subject(source, target, precision, revision)
    write_view(subject, out, block)
    gc.freeze()
    print(f"Wrote {out}.", file=sys.stderr)
    if subject.faults:
        raise LoweringError("\n".join(subject.faults))
