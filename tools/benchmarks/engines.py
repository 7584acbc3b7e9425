"""The engines that are compared, each timed in a fresh process of its own."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lowering.tools.benchmarks import programs
from lowering.tools.measuring.memory import peak_memory
from lowering.tools.measuring.timing import Engine, OurEngine, Timing, time_run

STEPS, THREADS = 32, 2
_LOWEST_VOCABULARY = 1000  # timing does not depend on the ids, so these suit every model


class Genai:
    def __init__(self, folder: Path, threads: int, length: int, rows: int) -> None:
        import onnxruntime_genai as genai

        # Left to itself, genai takes half the cores.
        options = {"session_options": {"intra_op_num_threads": threads}}
        config = genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self._genai, self._model, self._rows = genai, genai.Model(config), rows
        self._parameters = genai.GeneratorParams(self._model)
        self._parameters.set_search_options(
            max_length=length + 1, min_length=length, batch_size=rows
        )
        self._generator: Any = None

    def restart(self) -> None:
        self._generator = None  # frees its cache first
        self._generator = self._genai.Generator(self._model, self._parameters)

    def feed(self, ids: list[int]) -> None:
        if self._rows > 1 and len(ids) == 1:  # a batch goes on only with tokens of its own
            self._generator.generate_next_token()
        else:
            self._generator.append_tokens(np.array([ids] * self._rows, np.int32))
        self._generator.get_logits()


class LlamaCpp:
    def __init__(self, file: Path, threads: int, length: int, flash: bool) -> None:
        import llama_cpp

        self._logits_of = llama_cpp.llama_get_logits_ith
        self._model = llama_cpp.Llama(
            str(file),
            n_ctx=length,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            verbose=False,
        )

    def restart(self) -> None:
        self._model.reset()

    def feed(self, ids: list[int]) -> None:
        self._model.eval(ids)

    def likeliest(self) -> int:
        logits = self._logits_of(self._model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (self._model.n_vocab(),)).argmax())


@dataclass(frozen=True)
class Run:
    """One engine on one model and prompt."""

    engine: str
    path: Path
    prompt: int = 512
    threads: int = THREADS
    rows: int = 1
    program: Path | None = None
    """For a peer that is one of `programs`."""

    def open(self) -> Engine:
        length = self.prompt + STEPS
        match self.engine:
            case "lowering":
                return OurEngine(self.path, self.threads, rows=self.rows)
            case "genai":
                return Genai(self.path, self.threads, length, self.rows)
        return LlamaCpp(self.path, self.threads, length, flash="flash" in self.engine)

    def measure(self) -> tuple[Timing, int]:
        """The timing after a short warm-up, and the peak memory."""
        job = self.path, self.threads, self.prompt, STEPS
        if self.program and self.engine == "OpenVINO":
            return programs.openvino(self.program, *job)
        if self.program:
            return programs.ik_llama(self.program, *job, repack="repacked" in self.engine)
        engine = self.open()
        time_run(engine, _LOWEST_VOCABULARY, min(self.prompt, 64), 2)
        return time_run(engine, _LOWEST_VOCABULARY, self.prompt, STEPS), peak_memory()
