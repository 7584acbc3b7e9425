"""The models that the benchmark runs, in each engine's format. Each is made when first used."""

import dataclasses
import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.numpy import save_file

import lowering
from lowering.choices import Precision, TargetName
from lowering.model.random_weights import random_weights
from lowering.model.spec import Spec
from lowering.readers.hugging_face import HUGGING_FACE
from lowering.readers.loading import open_source, source_weights
from lowering.tools.benchmarks.gguf_files import quantize_gguf, write_gguf
from lowering.weights.lazy import BFLOAT16

LARGE, MEDIUM, SMALL = (f"SmolLM2-{size}-Instruct" for size in ("1.7B", "360M", "135M"))
LOOPED, WIDE, WINDOWED = "looped", "wide", "windowed"

PRECISIONS: tuple[Precision, ...] = ("keep", "int8", "int4")
GGUF_KINDS = {"keep": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
OPENVINO_KINDS = {"keep": "fp16", "int8": "int8", "int4": "int4"}
GENAI_KINDS = {"keep": "fp32", "int8": "int8", "int4": "int4"}


@dataclass(frozen=True)
class Models:
    work: Path
    ik_llama: Path | None = None
    """The `llama-bench` of ik_llama.cpp."""
    openvino_environment: Path | None = None

    def checkpoint(self, name: str) -> Path:
        if name in (LARGE, MEDIUM, SMALL):
            patterns = ["*.json", "model.safetensors"]
            return Path(snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=patterns))
        folder = self.work / name
        if not (folder / "model.safetensors").exists():
            {LOOPED: self._make_looped, WIDE: self._make_wide, WINDOWED: self._make_windowed}[name](
                folder
            )
        return folder

    def ours(self, name: str, precision: Precision, target: TargetName = "cpu") -> Path:
        folder = self.work / f"{name}-{target}-{precision}"
        if not folder.exists():
            lowering.export(self.checkpoint(name), folder, target, precision)
        return folder

    def ours_from(self, file: Path) -> Path:
        folder = self.work / f"{file.stem}-kept"
        return folder if folder.exists() else lowering.export(file, folder)

    def gguf(self, name: str, kind: str) -> Path:
        file = self.work / f"{name}-{kind}.gguf"
        if not file.exists() and kind == "BF16":
            write_gguf(self.checkpoint(name), file)
        elif not file.exists():
            quantize_gguf(self.gguf(name, "BF16"), file, kind)
        return file

    def openvino(self, name: str, precision: str) -> Path:
        assert self.openvino_environment is not None
        folder = self.work / f"{name}-openvino-{precision}"
        if not (folder / "openvino_model.bin").exists():
            command = [str(self.openvino_environment / "bin/optimum-cli"), "export", "openvino"]
            options = [
                "--task=text-generation-with-past",
                f"--weight-format={OPENVINO_KINDS[precision]}",
            ]
            model = f"--model={self.checkpoint(name)}"
            subprocess.run([*command, model, *options, folder], check=True, capture_output=True)
        return folder

    def genai(self, name: str, precision: str) -> Path:
        folder = self.work / f"{name}-genai-{precision}"
        if not (folder / "genai_config.json").exists():
            subprocess.run(
                self.genai_command(name, precision, folder), check=True, capture_output=True
            )
        return folder

    def genai_command(self, name: str, precision: str, out: Path) -> list[str | Path]:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        paths: list[str | Path] = [
            "-i",
            self.checkpoint(name),
            "-o",
            out,
            "-c",
            self.work / "cache",
        ]
        return [*builder, *paths, "-p", GENAI_KINDS[precision]]

    def _make_looped(self, folder: Path) -> None:
        """The medium model with random gates. Its text means nothing, but its cost is real."""
        source, dense = open_source(self.checkpoint(MEDIUM))
        spec = dataclasses.replace(
            Spec(**vars(dense)), architecture="iquestloopcoder", loop_count=2, loop_window=64
        )
        weights = random_weights(spec.decoder(), 0, BFLOAT16) | source_weights(source, dense)
        folder.mkdir(exist_ok=True)
        (folder / "spec.json").write_text(json.dumps(dataclasses.asdict(spec)))
        save_file({name: w.whole() for name, w in weights.items()}, folder / "model.safetensors")

    def _make_windowed(self, folder: Path) -> None:
        """The small model as a Mistral with a window of 512."""
        family = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
        self._copy_small(folder, family | {"sliding_window": 512})
        shutil.copy(self.checkpoint(SMALL) / "model.safetensors", folder)

    def _make_wide(self, folder: Path) -> None:
        """Two random blocks of the 40B model's width."""
        widths = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 2}
        self._copy_small(folder, widths | {"num_attention_heads": 40, "num_key_value_heads": 8})
        spec = open_source(folder / "config.json")[1]
        weights = random_weights(spec.decoder(), 0, BFLOAT16)
        save_file(
            {HUGGING_FACE.stored_name(spec, n): w.whole() for n, w in weights.items()},
            folder / "model.safetensors",
            {"format": "pt"},
        )

    def _copy_small(self, folder: Path, changes: Mapping[str, object]) -> None:
        small = self.checkpoint(SMALL)
        shutil.copytree(
            small, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
        )
        config = json.loads((small / "config.json").read_bytes())
        (folder / "config.json").write_text(json.dumps({**config, **changes}))
