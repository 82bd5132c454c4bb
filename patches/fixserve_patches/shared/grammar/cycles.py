"""Finds the parts of a graph in which each node leads to every other one."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def components_of(edges: Mapping[Node, Sequence[Node]]) -> dict[Node, Node]:
    """Return, for each node, the one that stands for its strongly connected component.

    A node comes before those that it leads to, unless they lead back to it.
    This is Kosaraju's algorithm, which `graphlib` lacks. It does not recurse, since a client
    chooses how deep the graph is.
    """
    sources: dict[Node, list[Node]] = defaultdict(list)
    finished: list[Node] = []
    entered: set[Node] = set()
    walk = [(node, False) for node in edges]
    while walk:
        node, is_finished = walk.pop()
        if is_finished:
            finished.append(node)
        elif node not in entered:
            entered.add(node)
            walk.append((node, True))
            for target in edges.get(node, ()):
                sources[target].append(node)
                walk.append((target, False))
    components: dict[Node, Node] = {}
    for leader in reversed(finished):
        todo = [leader]
        while todo:
            node = todo.pop()
            if node not in components:
                components[node] = leader
                todo += sources[node]
    return components
