"""Read a folder or a lone config, in whichever layout it has."""

from functools import partial

from lowering.errors import LoweringError
from lowering.model.spec import Spec
from lowering.readers.checkpoint_format import Layout
from lowering.readers.folder import Folder
from lowering.readers.hugging_face import HUGGING_FACE
from lowering.readers.mistral import MISTRAL
from lowering.readers.native import NATIVE
from lowering.readers.shards import offers_weights, read_weights
from lowering.readers.source import Source, Tensors
from lowering.readers.text import read_text
from lowering.readers.tying import tie_embeddings

_LAYOUTS = (NATIVE, HUGGING_FACE, MISTRAL)
_CONFIG_FILES = [layout.config_file for layout in _LAYOUTS]


def read_config_file(folder: Folder, file: str) -> Source:
    origin, document = folder.origin(file), folder.document(file)
    layout = max(_LAYOUTS, key=lambda layout: len(document.keys() & layout.typical_keys))
    if layout.typical_keys.isdisjoint(document):
        raise LoweringError(f"{origin}: has none of the keys of a {' or '.join(_CONFIG_FILES)}")
    return Source(layout.read_config(origin, document))


def read_folder(folder: Folder) -> Source:
    layout = _layout_of(folder)
    return Source(
        layout.read_config(folder.origin(layout.config_file), folder.document(layout.config_file)),
        tensors=partial(read_tensors, folder, layout),
        text=partial(read_text, folder),
        remote=folder.remote is not None,
        close=folder.close,
    )


def read_tensors(folder: Folder, layout: Layout, spec: Spec) -> Tensors:
    origin, weights = read_weights(folder, layout.weights_file, partial(layout.is_harmless, spec))
    stored = {name: layout.arrange(spec, name, weight) for name, weight in weights.items()}

    def stored_name(name: str) -> str:
        spellings = layout.spellings(layout.stored_name(name))
        return next((spelling for spelling in spellings if spelling in stored), spellings[0])

    tensors = Tensors(origin, stored, stored_name)
    return tie_embeddings(tensors) if spec.tied_embeddings else tensors


def _layout_of(folder: Folder) -> Layout:
    layouts = [layout for layout in _LAYOUTS if folder.offers(layout.config_file)]
    if folder.remote and HUGGING_FACE in layouts:
        return HUGGING_FACE
    if layouts:
        # Mistral publishes two configs, and people download the weights for one.
        return max(layouts, key=lambda layout: offers_weights(folder, layout.weights_file))
    folder.fetch([HUGGING_FACE.config_file])  # offline, this says what the cache lacks
    raise LoweringError(f"{folder.name}: holds no {' or '.join(_CONFIG_FILES)}")
