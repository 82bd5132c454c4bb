"""Runs inside mlx-lm's or mlx-vlm's own Python, for the simulations of a Mac."""

import os
import sys
from functools import wraps
from importlib import import_module
from pathlib import Path

from fixserve_compat.mlx_lm.inside import metal
from fixserve_compat.mlx_lm.inside.driver import Host, load, some_tokens
from fixserve_compat.mlx_vlm.faults import let_ranks_take_llama

READS = "blocking-reads"
_OF_AN_ARRAY = ("item", "tolist", "__bool__", "__int__", "__float__", "__array__")


def count_blocking_reads():
    """Add a byte to the file `READS` for each call that would wait for a GPU."""
    import mlx.core as mx
    import numpy as np

    file = os.open(READS, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def count(owner, name, needs_an_array=False):
        original = getattr(owner, name)

        @wraps(original)
        def counted(*args, **kwargs):
            if not needs_an_array or (args and isinstance(args[0], mx.array)):
                os.write(file, b".")
            return original(*args, **kwargs)

        setattr(owner, name, counted)

    for name in ("eval", "synchronize"):
        count(mx, name)
    for name in (name for name in _OF_AN_ARRAY if hasattr(mx.array, name)):
        count(mx.array, name)
    for name in ("array", "asarray", "frombuffer"):
        count(np, name, needs_an_array=True)


def count_reads_of_plain_steps():
    """Count as above, where drafts are looked for but never made, as after they have lost."""
    from fixserve_patches.shared.drafts.policy import DraftPolicy

    DraftPolicy.rows_for = lambda policy, matched: 1
    count_blocking_reads()


def _evaluate_each_layer_by_itself():
    """Make the rollback work as at real sizes, where one layer is more than is ever held twice."""
    if rollback := sys.modules.get("fixserve_patches.mlx.adapter.rollback"):
        rollback.GROUP_BYTES = 1


def fail_on_a_rank(is_sharded):
    """Have each rank of mlx-vlm's cluster follow the plan in a folder of its own."""
    let_ranks_take_llama()
    if is_sharded:
        model = import_module("mlx_vlm.models.llama").Model
        model.shard = lambda whole, group=None: whole.language_model.shard(group)
    if "MLX_RANK" in os.environ:
        metal.inject(f"rank-{os.environ['MLX_RANK']}")


def _generated(model, prompt):
    import mlx.core as mx

    generate_step = import_module("mlx_lm.generate").generate_step
    steps = generate_step(mx.array(prompt), model, max_tokens=4, prefill_step_size=80)
    return [token for token, _ in steps]


def replies_of_a_host(folders, error):
    """Run, on each model, one prompt by itself and a batch of two that join a running reply."""
    metal.inject()
    _evaluate_each_layer_by_itself()
    prompts = [some_tokens(150), some_tokens(131, 1)]
    seen = []
    for folder in folders:
        plan = metal.Plan(error, largest=32, beyond=90, times=1000 if error else 0)
        plan.write(Path())
        replies = [_generated(load(folder), prompts[0])]
        host = Host(load(folder), prefill_step_size=80)
        host.insert(some_tokens(5, 2), 12)
        for _ in range(3):
            host.step()
        for prompt in prompts:
            host.insert(prompt, 4)
        host.finish()
        steps = metal.steps_in(Path())
        seen.append(
            {
                "replies": [*replies, *host.output.values()],
                "computed": sum(step.tokens for step in steps if not step.has_failed),
                "failures": sum(step.has_failed for step in steps),
            }
        )
    return seen
