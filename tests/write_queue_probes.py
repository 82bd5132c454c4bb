"""Runs inside mlx-vlm's server, and measures the memory that only the disk's write queue holds."""

import gc
import json
from pathlib import Path


def measure_write_queue(path):
    """Empty the queue at the end of each reply. Add its size, and what that freed, to the file."""
    import mlx.core as mx
    from mlx_vlm.generate.ar import GenerationBatch

    from fixserve_patches.shared.disk.process import DISK

    take_step = GenerationBatch.next

    def active_bytes():
        mx.synchronize()
        gc.collect()
        return mx.get_active_memory()

    def step_and_measure(batch):
        responses = take_step(batch)
        if any(response.finish_reason for response in responses):
            queued = DISK.write_queue.nbytes
            before = active_bytes()
            DISK.write_queue.clear()
            with Path(path).open("a") as file:
                print(json.dumps({"queued": queued, "freed": before - active_bytes()}), file=file)
        return responses

    GenerationBatch.next = step_and_measure
