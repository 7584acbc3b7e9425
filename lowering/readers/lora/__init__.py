"""A PEFT LoRA adapter, read as its base model with the adapter merged in."""

from dataclasses import replace
from functools import partial

from lowering.errors import LoweringError
from lowering.model.spec import BaseSpec
from lowering.paths import user_path
from lowering.readers.checkpoint import read_tensors
from lowering.readers.folder import Folder
from lowering.readers.hugging_face import HUGGING_FACE
from lowering.readers.locating import locate
from lowering.readers.lora.adapter import CONFIG_FILE, WEIGHTS_FILE, Adapter, read_changes
from lowering.readers.lora.settings import Settings, read_settings
from lowering.readers.shards import offers_weights
from lowering.readers.source import Source, Tensors
from lowering.readers.text import read_adapted_text
from lowering.text.files import reading

_PICKLED_FILE = "adapter_model.bin"


def is_adapter(folder: Folder) -> bool:
    """Whether the folder holds a LoRA adapter.

    A config with no adapter weights, beside a whole model's, is left over from a merge.
    """
    folder.watch([CONFIG_FILE, WEIGHTS_FILE])
    if not folder.offers(CONFIG_FILE):
        return False
    return folder.offers(WEIGHTS_FILE) or folder.offers(_PICKLED_FILE) or not _is_whole(folder)


def read_adapter(folder: Folder) -> Source:
    """Read the two configs and the adapter's header. Weights are merged as they are read."""
    settings = read_settings(folder.origin(CONFIG_FILE), folder.document(CONFIG_FILE))
    if not folder.may_offer(WEIGHTS_FILE):
        pickled = f"; pickled weights ({_PICKLED_FILE}) can run code and are never read"
        hint = pickled if folder.offers(_PICKLED_FILE) else ""
        raise LoweringError(f"{folder.name}: holds no {WEIGHTS_FILE}{hint}")
    base, config_file = _base(folder, settings), HUGGING_FACE.config_file
    config = HUGGING_FACE.read_config(base.origin(config_file), base.document(config_file))
    if config.left_out:
        raise LoweringError(
            f"{folder.name}: an adapter on a multimodal model is not supported; merge it first"
        )
    if config.scheme:
        raise LoweringError(
            f"{folder.name}: an adapter on a quantized model ({config.scheme.quant_method}) "
            "is not supported, since the merged weights would have no codes"
        )
    adapter = Adapter(folder.origin(WEIGHTS_FILE), settings, read_changes(folder), config)

    def tensors(spec: BaseSpec) -> Tensors:
        base_spec = replace(spec, tied_embeddings=adapter.base_is_tied)
        return adapter.merged(spec, read_tensors(base, HUGGING_FACE, config, base_spec))

    def close() -> None:
        folder.close()
        base.close()

    return Source(
        adapter.merged_config(),
        tensors=tensors,
        text=partial(read_adapted_text, folder, base),
        remote=bool(folder.remote or base.remote),
        close=close,
    )


def _is_whole(folder: Folder) -> bool:
    return offers_weights(folder, HUGGING_FACE.weights_file)


def _base(folder: Folder, settings: Settings) -> Folder:
    name = settings.base_model_name_or_path
    field = f"{folder.origin(CONFIG_FILE)}: base_model_name_or_path ({name!r})"
    if _is_whole(folder):
        # transformers puts the adapter on these weights, and PEFT on those that its config names.
        with reading(field):
            is_own_base = name == folder.name or user_path(name).resolve() == folder.path.resolve()
        if not is_own_base:
            raise LoweringError(
                f"{folder.name}: holds both a whole model and {WEIGHTS_FILE}; remove that file "
                "if it is merged already, or else move the adapter to a folder of its own"
            )
        return folder
    try:
        location = locate(name, settings.revision)
    except LoweringError as error:
        raise LoweringError(f"{field} cannot be read\n{error}") from error
    base = location.folder
    if location.file or location.tag or not base.may_offer(HUGGING_FACE.config_file):
        raise LoweringError(f"{field} is not a folder with a {HUGGING_FACE.config_file}")
    if is_adapter(base):
        raise LoweringError(f"{field} holds an adapter too; merge that one first")
    return base
