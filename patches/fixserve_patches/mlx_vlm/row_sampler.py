"""Stands in for a batch's one sampler, and gives each row its own."""

from collections.abc import Iterable, Sequence
from typing import Any

from fixserve_patches.mlx_shared.token_ids import as_ids
from fixserve_patches.mlx_vlm.upstream import Wrapped, mx


def greedy(logprobs: Any) -> Any:
    return mx.argmax(logprobs, axis=-1)


class RowSampler:
    """`uids` are the rows of the step that is being taken."""

    def __init__(self, shared: Wrapped) -> None:
        self._shared = shared
        self.own: dict[int, Wrapped] = {}
        self.uids: Sequence[int] = ()

    def keep(self, uids: Iterable[int]) -> None:
        self.own = {uid: self.own[uid] for uid in uids if uid in self.own}

    @property
    def all_greedy(self) -> bool:
        return all(self.own.get(uid, self._shared) is greedy for uid in self.uids)

    def __call__(self, logprobs: Any) -> Any:
        return self.sample_target(logprobs)

    def sample_target(self, logprobs: Any, **places: Sequence[int]) -> Any:
        """`places` give a seeded sampler the positions. Rows that share a sampler go at once."""
        groups: dict[int, tuple[Wrapped, list[int]]] = {}
        for row, uid in enumerate(self.uids):
            sampler = self.own.get(uid, self._shared)
            groups.setdefault(id(sampler), (sampler, []))[1].append(row)
        tokens, order = [], []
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
