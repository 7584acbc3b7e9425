"""The peers that are programs of their own: ik_llama.cpp's llama-bench, and OpenVINO GenAI."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from lowering.tools.measuring.memory import peak_memory_of_children
from lowering.tools.measuring.timing import Timing


def ik_llama(
    program: Path, file: Path, threads: int, prompt: int, steps: int, repack: bool
) -> tuple[Timing, int]:
    """Time a prompt, and then the steps after one. A short first test warms it up."""
    tests = ["-p", f"64,{prompt}", "-n", "0", "-gp", f"{prompt},{steps}", "-r", "1", "-w", "0"]
    options = ["-t", str(threads), "-rtr", str(int(repack)), "-o", "json"]
    results, busy = _run([program, "-m", file, *tests, *options])
    _, prompted, stepped = (result["avg_ts"] for result in results)
    return Timing(prompt / prompted, 1 / stepped, busy), peak_memory_of_children()


def openvino(
    environment: Path, folder: Path, threads: int, prompt: int, steps: int
) -> tuple[Timing, int]:
    script = Path(__file__).with_name("openvino_run.py")
    numbers = map(str, (threads, prompt, steps))
    timing, _ = _run([environment / "bin/python", "-I", script, folder, *numbers])
    return Timing(*timing), peak_memory_of_children()


def _run(command: Sequence[str | Path]) -> tuple[Any, float]:
    """Give the JSON that a command prints, and its processor time over its wall time."""
    before, start = os.times(), perf_counter()
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    after = os.times()
    used = after.children_user + after.children_system - sum(before[2:4])
    return json.loads(output[output.index("[") :]), used / (perf_counter() - start)
