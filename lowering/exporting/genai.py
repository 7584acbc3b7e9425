"""The files that let onnxruntime-genai load an export as it is."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lowering.errors import LoweringError
from lowering.model.spec import BaseSpec
from lowering.ops.library import library_file, library_path
from lowering.storage.checksums import file_checksum
from lowering.storage.integrity import change_in, open_export
from lowering.storage.interface import Interface
from lowering.storage.manifest import GENAI_FILE, MANIFEST_FILE, MODEL_FILE, write_manifest
from lowering.storage.provider_options import CUDA_OPTIONS
from lowering.text.sampling_defaults import SamplingDefaults

# genai allocates its whole cache at once, so its default length is modest. Callers can raise it.
_DEFAULT_LENGTH = 8192
_PHI3_SWITCH = 4096


def write_genai_files(
    folder: Path,
    spec: BaseSpec,
    interface: Interface,
    end_tokens: tuple[int, ...],
    sampling: SamplingDefaults,
) -> None:
    decoder: dict[str, Any] = {
        "filename": MODEL_FILE,
        "session_options": {"log_severity_level": 3},
        "hidden_size": spec.model_width,
        "head_size": interface.caches[0].head_width,
        "num_attention_heads": spec.query_head_count,
        "num_key_value_heads": interface.caches[0].heads,
        # Later loops' caches are further layers to genai.
        "num_hidden_layers": len(interface.caches),
    }
    if interface.provider == "cuda":
        decoder["session_options"]["provider_options"] = [{interface.provider: CUDA_OPTIONS}]
        # Named even where it was not built: without it, genai would put bodies on the CPU.
        decoder["session_options"]["custom_ops_library"] = library_file(interface.provider)
    if windowed := interface.rings:
        decoder["sliding_window"] = {
            "window_size": max(windowed.values()),
            "cache_slack": interface.spare_slots,
            "layers": list(windowed),
            "slide_inputs": False,
            "slide_key_value_cache": False,
        }

    ends = [token for token in end_tokens if token < interface.vocabulary_size]
    # genai fills a cache anew where the rotary angles switch, but only for this type and length,
    # and not if it is a ring.
    refills = interface.rope_switch == _PHI3_SWITCH and not interface.rings
    context = min(filter(None, [interface.maximum_context, not refills and interface.rope_switch]))
    model = {
        "type": "phi3" if refills else "decoder",
        "context_length": context,
        "vocab_size": interface.vocabulary_size,
        "eos_token_id": ends or [interface.vocabulary_size - 1],
        "pad_token_id": ends[0] if ends else 0,
        "decoder": decoder,
    }
    # Past a switch, genai would rewind to keys with the wrong angles, so that is not the default.
    search = {
        "max_length": min(context, interface.rope_switch or context, _DEFAULT_LENGTH),
        "past_present_share_buffer": True,
        # genai must have an end token. The last id stands in, and this keeps it from being picked.
        "min_length": 0 if ends else interface.maximum_context,
        "do_sample": sampling.temperature > 0,
        "temperature": sampling.temperature or 1.0,
        "top_k": min(sampling.top_k or 0, interface.vocabulary_size),
        "top_p": sampling.top_p,
        "repetition_penalty": sampling.repetition_penalty,
    }
    config = {"model": model, "search": search}
    if interface.own_ops and (library := library_path(interface.provider)):
        _place_library(library, folder, config)
    (folder / GENAI_FILE).write_text(json.dumps(config, indent=2), "utf-8")


def refresh_library(folder: Path) -> None:
    """Give an export this machine's kernel library, in place of the one it was made with."""
    manifest = open_export(folder)
    interface = manifest.interface
    library = library_path(interface.provider)
    if not interface.own_ops:
        raise LoweringError(
            f"{folder}: an export for the target {manifest.target} needs no library"
        )
    if library is None:
        compiler = "nvcc" if interface.provider == "cuda" else "a C++ compiler"
        raise LoweringError(f"lowering was installed without {compiler}, so it has no library")
    if library.name not in manifest.files and (folder / library.name).exists():
        raise LoweringError(
            f"{folder / library.name} is not the export's file, so it is not replaced"
        )
    try:
        config = json.loads((folder / GENAI_FILE).read_bytes())
        with TemporaryDirectory(dir=folder) as temporary:
            staging = Path(temporary)
            _place_library(library, staging, config)
            (staging / GENAI_FILE).write_text(json.dumps(config, indent=2), "utf-8")
            # A config that the user has edited stays on record as theirs.
            edited = GENAI_FILE in manifest.files and change_in(folder, manifest, GENAI_FILE)
            ours = [path for path in staging.iterdir() if not (edited and path.name == GENAI_FILE)]
            records = {
                "files": manifest.files | {path.name: path.stat().st_size for path in ours},
                "checksums": manifest.checksums | {path.name: file_checksum(path) for path in ours},
            }
            write_manifest(staging, manifest.model_copy(update=records))
            for name in (MANIFEST_FILE, library.name, GENAI_FILE):
                (staging / name).replace(folder / name)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LoweringError(f"{folder / GENAI_FILE} could not be updated: {error!r}") from None


def _place_library(library: Path, folder: Path, config: dict[str, Any]) -> None:
    """genai loads a library only from the model's own folder."""
    shutil.copyfile(library, folder / library.name)
    config["model"]["decoder"]["session_options"]["custom_ops_library"] = library.name
