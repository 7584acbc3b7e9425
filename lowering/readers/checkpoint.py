"""Read a folder or a lone config, in whichever layout it has."""

from functools import partial
from pathlib import Path

from lowering.passes.errors import LoweringError
from lowering.readers.folder import Folder
from lowering.readers.hugging_face import HUGGING_FACE
from lowering.readers.layout import Layout
from lowering.readers.mistral import MISTRAL
from lowering.readers.native import NATIVE
from lowering.readers.shards import holds_weights, read_weights
from lowering.readers.tying import tie_embeddings
from lowering.source import Source, Tensors, TextFiles
from lowering.spec import Spec
from lowering.text.collect import TEXT_FILES, collect_text_files
from lowering.text.files import read_document

_LAYOUTS = (NATIVE, HUGGING_FACE, MISTRAL)
_CONFIG_FILES = [layout.config_file for layout in _LAYOUTS]
_ADAPTER_FILE = "adapter_config.json"


def read_config_file(path: Path) -> Source:
    document = read_document(path, str(path))
    layout = max(_LAYOUTS, key=lambda layout: len(document.keys() & layout.typical_keys))
    if layout.typical_keys.isdisjoint(document):
        raise LoweringError(f"{path}: has none of the keys of a {' or '.join(_CONFIG_FILES)}")
    return Source(layout.read_config(str(path), document))


def read_folder(folder: Folder) -> Source:
    layout = _layout_of(folder)
    origin = folder.origin(layout.config_file)
    return Source(
        layout.read_config(origin, read_document(folder.path / layout.config_file, origin)),
        tensors=partial(_read_tensors, folder, layout),
        text=partial(_read_text, folder),
        remote=folder.remote is not None,
    )


def _layout_of(folder: Folder) -> Layout:
    if folder.remote:
        # What else happens to be in the cache must not change which model a hub id means.
        folder.fetch([HUGGING_FACE.config_file])
        if folder.holds(HUGGING_FACE.config_file):
            return HUGGING_FACE
        folder.fetch(_CONFIG_FILES)
    if layouts := [layout for layout in _LAYOUTS if folder.holds(layout.config_file)]:
        # Mistral publishes two configs, and people download the weights for one.
        return max(layouts, key=lambda layout: holds_weights(folder, layout.weights_file))
    _refuse_adapter(folder)
    raise LoweringError(f"{folder.name}: holds no {' or '.join(_CONFIG_FILES)}")


def _read_tensors(folder: Folder, layout: Layout, spec: Spec) -> Tensors:
    _refuse_adapter(folder)
    origin, weights = read_weights(folder, layout.weights_file, partial(layout.is_harmless, spec))
    stored = {name: layout.arrange(spec, name, weight) for name, weight in weights.items()}
    tensors = Tensors(origin, stored, layout.stored_name)
    return tie_embeddings(tensors) if spec.tied_embeddings else tensors


def _read_text(folder: Folder) -> TextFiles:
    folder.fetch(TEXT_FILES)
    return collect_text_files(folder.path)


def _refuse_adapter(folder: Folder) -> None:
    """transformers applies an adapter that lies beside the weights, so they are not the model."""
    folder.fetch([_ADAPTER_FILE])
    if folder.holds(_ADAPTER_FILE):
        raise LoweringError(
            f"{folder.origin(_ADAPTER_FILE)}: adapters are not supported; "
            "merge it into its base model, or remove this file if it is merged already"
        )
