"""Write a model's view in the format that a file's suffix names."""

from pathlib import Path

from lowering.errors import LoweringError
from lowering.tools.viewer.architecture import architecture
from lowering.tools.viewer.figure import Figure
from lowering.tools.viewer.graph_files import dot, graphml
from lowering.tools.viewer.output_file import write_signed
from lowering.tools.viewer.sheets import sheets
from lowering.tools.viewer.summary import facts
from lowering.tools.viewer.svg import standalone_svg
from lowering.tools.viewer.viewed_model import ViewedModel
from lowering.tools.viewer.web_page import page

_PICTURES = ".svg", ".dot"
_SUFFIXES = ".html", *_PICTURES, ".graphml"
_CAPTION_FACTS = "parameters", "weights", "operations per token"


def check_format(out: Path, block: int | None) -> None:
    suffix = out.suffix.lower()
    if suffix not in _SUFFIXES:
        raise LoweringError(f"{out}: the name must end in one of {', '.join(_SUFFIXES)}")
    if block is not None and suffix not in _PICTURES:
        raise LoweringError(f"--block is for {' and '.join(_PICTURES)}; {out} holds every block")


def write_view(
    viewed: ViewedModel, out: Path, block: int | None = None, force: bool = False
) -> None:
    """A picture shows the architecture, or `block` as the last step has it."""
    write_signed(out, _render(viewed, out.suffix.lower(), block), force)


def _render(viewed: ViewedModel, suffix: str, block: int | None) -> str:
    if suffix == ".html":
        return page(viewed)
    known = facts(viewed)
    totals = [f"{known[name]} {name}" for name in _CAPTION_FACTS if name in known]
    captions = [
        ("name", viewed.title if block is None else f"{viewed.title}, block {block}"),
        ("note", "  ·  ".join([known["architecture"], *totals])),
        *(("fault", fault) for fault in viewed.faults),
        *(("note", note) for note in viewed.notes if viewed.faults),
    ]
    lines = [text for _, text in captions]
    if suffix == ".graphml":
        return graphml(viewed.steps[-1], lines)
    figure = architecture(viewed)[0] if block is None else _block_figure(viewed, block)
    return standalone_svg(figure, captions) if suffix == ".svg" else dot(figure, lines)


def _block_figure(viewed: ViewedModel, block: int) -> Figure:
    for place, (figure, _) in sheets(viewed.steps[-1], viewed.decoder):
        if place and place.block == block:
            return figure
    raise LoweringError(f"--block ({block}) is not from 0 to {len(viewed.decoder.blocks) - 1}")
