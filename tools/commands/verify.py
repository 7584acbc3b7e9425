"""`lowering verify`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from lowering.errors import inert
from lowering.tools.commands.options import Folder, Provider, Revision, Source, Threads

_FAILED = 1


def verify(
    folder: Folder,
    source: Source,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Your own text, in place of the built-in passage.")
    ] = None,
    tokens: Annotated[
        int | None, Option(show_default="the text, and past any window", help="Prompt length.")
    ] = None,
    random_weights: Annotated[
        int | None, Option(metavar="SEED", help="The seed that the export was made with.")
    ] = None,
    revision: Revision = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    provider: Provider = None,
    threads: Threads = None,
) -> None:
    """Check that an export computes its source's model. Exits with 1 if it does not."""
    from rich.console import Console

    from lowering.tools.verify import verification
    from lowering.tools.verify.summary import summary

    with Console(stderr=True).status("Loading") as status:
        report = verification.verify(
            folder,
            source,
            text=text,
            tokens=tokens,
            random_weights=random_weights,
            revision=revision,
            provider=provider,
            threads=threads,
            progress=status.update,
        )
    print(
        report.model_dump_json(indent=2, ensure_ascii=True) if as_json else inert(summary(report))
    )
    if not report.passed:
        raise Exit(_FAILED)
