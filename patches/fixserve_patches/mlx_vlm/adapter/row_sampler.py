"""Stands in for a batch's one sampler, and gives each row its own."""

from collections.abc import Sequence

from fixserve_patches.mlx.adapter.core import Array, Sampler, mx
from fixserve_patches.mlx.token_ids import as_ids

_SETTINGS = ("temperature", "top_p", "top_k", "seed", "top_n_sigma", "p_less", "typical_p")


def sampling_of(args: object) -> tuple[object, ...]:
    """Return those of a request's settings from which the server makes its sampler."""
    return tuple(getattr(args, name, None) for name in _SETTINGS)


def greedy(logprobs: Array) -> Array:
    return mx.argmax(logprobs, axis=-1)


class RowSampler:
    """A sampler for each row. `uids` are the rows of the step that is being taken."""

    def __init__(self, shared: Sampler) -> None:
        self._shared = shared
        self.own: dict[int, Sampler] = {}
        self.uids: Sequence[int] = ()

    @property
    def all_greedy(self) -> bool:
        return all(self.own.get(uid, self._shared) is greedy for uid in self.uids)

    def __call__(self, logprobs: Array) -> Array:
        return self.sample_target(logprobs)

    def sample_target(self, logprobs: Array, **places: Sequence[int]) -> Array:
        """`places` give a seeded sampler the positions. Rows that share a sampler go at once."""
        groups: dict[int, tuple[Sampler, list[int]]] = {}
        for row, uid in enumerate(self.uids):
            sampler = self.own.get(uid, self._shared)
            groups.setdefault(id(sampler), (sampler, []))[1].append(row)
        tokens, order = list[Array](), list[int]()
        for sampler, rows in groups.values():
            own = logprobs if len(groups) == 1 else logprobs[mx.array(rows)]
            if places and hasattr(sampler, "sample_target"):
                chosen = {name: [values[row] for row in rows] for name, values in places.items()}
                tokens.append(sampler.sample_target(own, **chosen))
            else:
                tokens.append(as_ids(sampler(own), own))
            order += rows
        if len(groups) == 1:
            return tokens[0]
        # Wide, because ids of mixed types would be joined as floats.
        joined = mx.concatenate([ids.astype(mx.int64).reshape(-1) for ids in tokens])
        return joined[mx.array(sorted(range(len(order)), key=order.__getitem__))]
