"""Read a folder or a lone config, in whichever format it has."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lowering.errors import LoweringError
from lowering.model.spec import BaseSpec
from lowering.readers.checkpoint_format import CheckpointFormat
from lowering.readers.folder import Folder
from lowering.readers.hugging_face import HUGGING_FACE
from lowering.readers.mistral import MISTRAL
from lowering.readers.native import NATIVE
from lowering.readers.quantized.tensors import decoded_weights
from lowering.readers.safetensors_header import FLOAT_TYPES, TYPES
from lowering.readers.shards import offers_weights, read_weights
from lowering.readers.source import Config, Source, Tensors
from lowering.readers.tensor_map import stored_parameters
from lowering.readers.text import read_text
from lowering.readers.tying import tie_embeddings, with_head
from lowering.weights.roles import Parameter

_FORMATS = (NATIVE, HUGGING_FACE, MISTRAL)
_CONFIG_FILES = [form.config_file for form in _FORMATS]


def read_config_file(folder: Folder, file: str) -> Source:
    origin, document = folder.origin(file), folder.document(file)
    form = max(_FORMATS, key=lambda form: len(document.keys() & form.typical_keys))
    if form.typical_keys.isdisjoint(document):
        raise LoweringError(f"{origin}: has none of the keys of a {' or '.join(_CONFIG_FILES)}")
    return Source(form.read_config(origin, document))


def read_folder(folder: Folder) -> Source:
    form = _format_of(folder)
    config = form.read_config(folder.origin(form.config_file), folder.document(form.config_file))
    return Source(
        config,
        tensors=partial(read_tensors, folder, form, config),
        text=partial(read_text, folder),
        remote=folder.remote is not None,
        close=folder.close,
    )


def read_tensors(folder: Folder, form: CheckpointFormat, config: Config, spec: BaseSpec) -> Tensors:
    is_harmless = partial(form.is_harmless, config, spec)
    types = TYPES if config.scheme else FLOAT_TYPES
    origin, weights = read_weights(folder, form.weights_file, is_harmless, types)
    if config.scheme:
        weights = decoded_weights(origin, config.scheme, weights, _parameter_finder(form, spec))
    stored = {name: form.arrange(spec, name, weight) for name, weight in weights.items()}
    spellings = {form.bare_name(spec, name): name for name in stored}

    def stored_name(name: str) -> str:
        usual = form.stored_name(spec, name)
        return usual if usual in stored else spellings.get(form.bare_name(spec, usual), usual)

    tensors = Tensors(origin, stored, stored_name, partial(form.convert, spec))
    if spec.tied_embeddings:
        return tie_embeddings(tensors)
    return with_head(tensors) if config.may_be_tied else tensors


def _parameter_finder(form: CheckpointFormat, spec: BaseSpec) -> Callable[[str], Parameter | None]:
    """Make a function from a stored name to its parameter. A tied model may store its head too."""
    parameters = replace(spec, tied_embeddings=False).decoder().parameters.values()
    bare_name = partial(form.bare_name, spec)
    expected = stored_parameters(parameters, lambda name: bare_name(form.stored_name(spec, name)))
    return lambda stored_name: expected.get(bare_name(stored_name))


def _format_of(folder: Folder) -> CheckpointFormat:
    formats = [form for form in _FORMATS if folder.offers(form.config_file)]
    if folder.remote and HUGGING_FACE in formats:
        return HUGGING_FACE
    if formats:
        # Mistral publishes two configs, and people download the weights for one.
        return max(formats, key=lambda form: offers_weights(folder, form.weights_file))
    folder.fetch([HUGGING_FACE.config_file])  # offline, this says what the cache lacks
    raise LoweringError(f"{folder.name}: holds no {' or '.join(_CONFIG_FILES)}")
