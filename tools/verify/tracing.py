"""Run an export through the product's own runtime, and keep what each block gave."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from lowering.errors import LoweringError
from lowering.passes.fusions.join_loops import STEP_SUFFIX
from lowering.runtime.engine import Engine, load_engine, provider_list, reporting, session_options
from lowering.runtime.sequence import Sequence
from lowering.storage.manifest import MODEL_FILE, WEIGHTS_FILE, read_manifest
from lowering.tools.verify.activation_store import ActivationStore
from lowering.tools.verify.operations import runs
from lowering.tools.verify.probe import Probe
from lowering.tools.verify.report import Fault, Place
from lowering.tools.verify.rounding import Floats

EMBEDDED, LOGITS, TRIMMED_LOGITS = "token_embedding.output", "logits", "trimmed_logits"
_CHUNK_TOKENS = 96


def run_export(
    folder: Path,
    provider: str | None,
    threads: int | None,
    model: ir.Model,
    places: list[Place],
    probe: Probe,
    store: ActivationStore,
) -> list[int] | Fault:
    """Store the logits and block outputs. Returns the greedy tokens, or why the run stopped.

    There is one more greedy token than there are steps, since the prompt gives the first.
    """
    wanted = {EMBEDDED: None} | {place.output: place for place in places}
    values = ir.convenience.create_value_mapping(model.graph)
    for name, place in wanted.items():
        if name not in values:
            return Fault(message=f"the export has no value named {name}", place=place)
        _add_output(model.graph, values[name], values.get(name + STEP_SUFFIX))

    engine = load_engine(folder, read_manifest(folder), provider, threads, kernels=True)
    greedy, stopped = _generate(engine, probe, store)
    # Given a folder, onnxruntime refuses links that lead out of it, as the hub cache's do.
    weights = (folder / WEIGHTS_FILE).resolve()
    options, providers = _options(engine, weights.parent), provider_list(engine.provider)
    engine = replace(engine, inference=None)  # only one copy of the model is loaded at a time
    if "final_lengths" in model.graph.initializers:
        engine = _with_fixed_length(engine, model.graph, len(probe.prompt) + probe.steps)
    with reporting(folder / MODEL_FILE):
        content = _serialized(model, weights.name)
        recorder = _Recorder(content, options, providers, enable_fallback=False)
    recorder.latest = dict.fromkeys(wanted, np.zeros(0, np.float32))

    # Every position is scored, so none is trimmed.
    sequence = Sequence(replace(engine, inference=recorder))
    chunks = [probe.prompt[run] for run in runs(len(probe.prompt), _CHUNK_TOKENS)]
    for chunk in chunks + [[token] for token in greedy[: probe.steps]]:
        try:
            logits = sequence.score(chunk)
        except LoweringError as error:
            spoiled = (wanted[n] for n, x in recorder.latest.items() if not np.isfinite(x).all())
            return Fault(message=str(error), place=next(spoiled, None))
        for name, rows in (recorder.latest | {LOGITS: logits}).items():
            store.append(name, rows)
    return stopped or greedy


def _add_output(graph: ir.Graph, value: ir.Value, in_a_step: ir.Value | None) -> None:
    """Add the value under its name, as float32, and with the rows that a step has elsewhere."""
    name, value.name = value.name, f"{value.name}.inner"
    if in_a_step:
        graph.append(joined := ir.node("Concat", [value, in_a_step], {"axis": 1}))
        (value,) = joined.outputs
        value.name = f"{name}.joined"
    graph.append(cast := ir.node("Cast", [value], {"to": ir.DataType.FLOAT}))
    cast.outputs[0].name, cast.outputs[0].dtype = name, ir.DataType.FLOAT
    graph.outputs.extend(cast.outputs)


def _with_fixed_length(engine: Engine, graph: ir.Graph, length: int) -> Engine:
    """Have the graph take the whole run's rotary angles from its first chunk on."""
    graph.initializers["final_lengths"].const_value = ir.Tensor(np.array([[length]]))
    interface = engine.interface.model_copy(update={"rope_switch": None})
    return replace(engine, manifest=engine.manifest.model_copy(update={"interface": interface}))


def _generate(
    engine: Engine, probe: Probe, store: ActivationStore
) -> tuple[list[int], Fault | None]:
    """As `lowering run` does it: trimmed, and on the untouched file."""
    sequence, greedy = Sequence(engine), list[int]()
    for _ in range(probe.steps + 1):
        try:
            logits = sequence.feed(greedy[-1:] or probe.prompt)
        except LoweringError as error:
            return greedy, Fault(message=str(error))
        store.append(TRIMMED_LOGITS, logits[None])
        greedy.append(int(logits.argmax()))
    return greedy, None


def _serialized(model: ir.Model, weights_file: str) -> bytes:
    proto = ir.to_proto(model)
    for tensor in proto.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = weights_file
    return proto.SerializeToString()


def _options(engine: Engine, weights_folder: Path) -> onnxruntime.SessionOptions:
    """The engine's own, for a graph that is loaded from memory."""
    # The options that a session gives back have lost our kernels.
    used = engine.inference.get_session_options()
    options = session_options(engine.provider) if engine.kernels else used
    options.intra_op_num_threads = used.intra_op_num_threads
    options.log_severity_level = used.log_severity_level
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(weights_folder)
    )
    return options


class _Recorder(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Whichever way the runtime calls it, it also fetches the values that `latest` names."""

    latest: dict[str, Floats]

    def run(self, names: list[str], inputs: dict[str, Any]) -> Any:
        outputs = super().run([*names, *self.latest], inputs)
        self._keep(outputs[len(names) :])
        return outputs[: len(names)]

    def run_with_iobinding(self, binding: onnxruntime.IOBinding) -> None:
        for name in self.latest:
            binding.bind_output(name)
        super().run_with_iobinding(binding)
        self._keep([value.numpy() for value in binding.get_outputs()[-len(self.latest) :]])

    def _keep(self, outputs: list[Any]) -> None:
        self.latest = {name: batch[0] for name, batch in zip(self.latest, outputs, strict=True)}
