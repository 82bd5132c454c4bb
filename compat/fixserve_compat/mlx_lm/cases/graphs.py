"""Cases with lazy graphs that grow with the reply, and rows that keep their batch alive."""

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.architectures import VARIABLES, tiny_architecture
from fixserve_compat.mlx_lm.inside import graphs

_STEPS = 400


def long_reply(lab: Lab) -> Evidence:
    """A hybrid model takes 400 steps. On Metal, each pending node holds one of 499,000 buffers."""
    folder = tiny_architecture(lab, "jamba").path
    for path in ("batch", "single"):
        count = lab.call(graphs.most_pending, folder, _STEPS, path, variables=VARIABLES)
        yield Check(
            f"{path}: few nodes are pending", count <= graphs.MOST_PENDING, f"{count} nodes"
        )


def row_of_a_finished_batch(lab: Lab) -> Evidence:
    """One of eight rows is kept, as the prompt cache keeps it."""
    folder = tiny_architecture(lab, "jamba").path
    declared, held = lab.call(graphs.bytes_of_a_finished_row, folder, variables=VARIABLES)
    yield Check("it holds about its own size", held < 2 * declared, f"{held} for {declared} bytes")


CASES = [
    Case("mlx-lm.settle-caches", long_reply),
    Case("mlx-lm.settle-caches", row_of_a_finished_batch),
]
