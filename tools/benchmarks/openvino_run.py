"""Time OpenVINO GenAI. It runs in that peer's own environment, which does not have `lowering`."""

import json
import sys
from importlib import import_module
from time import perf_counter, process_time

import numpy as np


def main(folder: str, threads: int, prompt: int, steps: int) -> None:
    """Print the prompt's seconds, a step's, and processor time over wall time."""
    openvino, genai = import_module("openvino"), import_module("openvino_genai")
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    scheduler.max_num_batched_tokens = 1 << 30  # as in a pipeline that is given no scheduler
    pipeline = genai.LLMPipeline(
        folder, "CPU", INFERENCE_NUM_THREADS=threads, scheduler_config=scheduler
    )
    for tokens, new_tokens in ((64, 3), (prompt, steps + 1)):  # the first warms it up
        ids = openvino.Tensor(np.random.default_rng(tokens).integers(1000, size=(1, tokens)))
        processor, start = process_time(), perf_counter()
        result = pipeline.generate(ids, max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
        busy = (process_time() - processor) / (perf_counter() - start)
    times = result.perf_metrics.get_ttft(), result.perf_metrics.get_tpot()
    print(json.dumps([*(time.mean / 1000 for time in times), busy]))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
