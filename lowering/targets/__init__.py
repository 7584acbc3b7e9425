"""The runtimes that we export for. Each is a list of passes, and the ops that may be left."""

from lowering.choices import TargetName
from lowering.targets.cpu import CPU
from lowering.targets.cuda import CUDA
from lowering.targets.onnx import ONNX
from lowering.targets.ort import ORT
from lowering.targets.target import Target

TARGETS: dict[TargetName, Target] = {"cpu": CPU, "cuda": CUDA, "ort": ORT, "onnx": ONNX}
