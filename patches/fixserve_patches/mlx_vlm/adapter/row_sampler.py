"""Stands in for a batch's one sampler, and gives each row its own."""

from collections.abc import Sequence

from fixserve_patches.mlx.adapter.core import Array, Sampler, mx
from fixserve_patches.mlx.token_ids import as_ids

_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "seed", "top_n_sigma", "p_less", "typical_p")


def sampling_of(args: object) -> tuple[object, ...]:
    """Return those of a request's settings from which the server makes its sampler."""
    return tuple(getattr(args, name, None) for name in _SETTINGS)


def greedy(logprobs: Array) -> Array:
    """Return the likeliest token of each row."""
    return mx.argmax(logprobs, axis=-1)


class RowSampler:
    """A sampler for each row. `uids` are the rows of the step that is being taken."""

    def __init__(self, shared: Sampler) -> None:
        self._shared = shared
        self.own: dict[int, Sampler] = {}
        self.uids: Sequence[int] = ()

    @property
    def all_greedy(self) -> bool:
        """Return whether each row of the step takes its likeliest token."""
        return all(self.own.get(uid, self._shared) is greedy for uid in self.uids)

    def __call__(self, logprobs: Array) -> Array:
        return self.sample_target(logprobs)

    def sample_target(self, logprobs: Array, **places: Sequence[int]) -> Array:
        """Sample each row. The `places` give a seeded sampler each row's id and position."""
        groups = self._rows_by_sampler()
        if len(groups) == 1:
            sampler, rows = groups[0]
            return _sample(sampler, logprobs, rows, places)
        tokens: list[Array] = []
        sampled_rows: list[int] = []
        for sampler, rows in groups:
            ids = _sample(sampler, logprobs[mx.array(rows)], rows, places)
            # Ids of mixed types would be joined as floats.
            tokens.append(ids.astype(mx.int64).reshape(-1))
            sampled_rows += rows
        in_row_order = sorted(range(len(sampled_rows)), key=sampled_rows.__getitem__)
        return mx.concatenate(tokens)[mx.array(in_row_order)]

    def _rows_by_sampler(self) -> list[tuple[Sampler, list[int]]]:
        """Group the rows, so that those which share a sampler are sampled in one call."""
        groups: dict[int, tuple[Sampler, list[int]]] = {}
        for row, uid in enumerate(self.uids):
            sampler = self.own.get(uid, self._shared)
            _, rows = groups.setdefault(id(sampler), (sampler, []))
            rows.append(row)
        return list(groups.values())


def _sample(
    sampler: Sampler, logprobs: Array, rows: list[int], places: dict[str, Sequence[int]]
) -> Array:
    """Return a token for each of the batch's `rows`, of which `logprobs` are the scores."""
    if places and hasattr(sampler, "sample_target"):
        own_places = {name: [values[row] for row in rows] for name, values in places.items()}
        tokens: Array = sampler.sample_target(logprobs, **own_places)
        return tokens
    return as_ids(sampler(logprobs), logprobs)
