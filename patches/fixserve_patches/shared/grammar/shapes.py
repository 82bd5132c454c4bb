"""Finds the unions of a schema that would double llama.cpp's stacks at each level.

llama.cpp reads all branches of a union side by side, and writes an object's required keys first.
If two branches get to a nested value before anything tells them apart, each reads it on its own.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

from fixserve_patches.shared.grammar.cycles import components_of
from fixserve_patches.shared.grammar.schema_limits import Node, follow

# Unions with no recursion may multiply the stacks by this much, as one holds the next.
_MAX_MULTIPLE = 1000
# A union that takes more comparisons than are left is relaxed unseen.
_MAX_COMPARISONS = 300_000
UNIONS = ("oneOf", "anyOf")
# An array's members have their index for a name. This name stands for all that are not named.
OTHERS = None

Name = str | int | None
Pair = tuple[Node, Node]


def _union_key(node: Node) -> str | None:
    return next((key for key in UNIONS if isinstance(node.get(key), list)), None)


def _nodes(values: Any) -> list[Node]:
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []


def _constants(node: Node) -> set[str] | None:
    values = [node["const"]] if "const" in node else node.get("enum")
    return set(map(json.dumps, values)) if isinstance(values, list) else None


def _may_be_equal(one: Node, other: Node) -> bool:
    ours, theirs = _constants(one), _constants(other)
    if ours is not None and theirs is not None:
        return bool(ours & theirs)
    kinds = [str(node.get("type")).replace("integer", "number") for node in (one, other)]
    return kinds[0] == kinds[1] or not all(isinstance(n.get("type"), str) for n in (one, other))


class Container:
    """An object or an array as llama.cpp writes it: the `required` members first, in order."""

    def __init__(self, kind: str, members: dict[Name, Any], required: list[Name]) -> None:
        self.kind = kind
        self.members = {name: part for name, part in members.items() if isinstance(part, dict)}
        self.required = required

    def member(self, name: Name) -> Node | None:
        return self.members.get(name, self.members.get(OTHERS))


class Shapes:
    """What the schemas in a document allow, as far as llama.cpp's converter reads them."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._containers: dict[int, Container | None] = {}
        self._branches: dict[int, list[Node]] = {}
        self._harmless: dict[int | None, set[tuple[int, int]]] = defaultdict(set)
        self._groups: dict[tuple[int, ...], list[list[Node]]] = {}
        self._comparisons = 0
        self._used = {id(root): root}
        self._edges: dict[int, list[int]] = {}
        todo = [root]
        for node in todo:
            container = self.container(node)
            inner = list(container.members.values()) if container else self._choices(node)
            self._edges[id(node)] = [id(each) for each in inner]
            new = {id(each): each for each in inner if id(each) not in self._used}
            self._used |= new
            todo += new.values()
        self._cycles = components_of(self._edges)

    def _choices(self, node: Node) -> list[Node]:
        if isinstance(reference := node.get("$ref"), str):
            return _nodes([follow(self._root, reference.split("/")[1:])])
        return _nodes(node[key]) if (key := _union_key(node)) else []

    def branches(self, node: Node) -> list[Node]:
        """Returns the schemas that a value may have, with references and unions spelled out."""
        if id(node) not in self._branches:
            found = {}
            todo = [node]
            while todo:
                if id(each := todo.pop()) not in found:
                    found[id(each)] = each
                    todo += reversed(self._choices(each))
            self._branches[id(node)] = [each for each in found.values() if not self._choices(each)]
        return self._branches[id(node)]

    def container(self, node: Node) -> Container | None:
        if id(node) not in self._containers:
            is_plain = not self._choices(node) and _constants(node) is None
            self._containers[id(node)] = self._read_container(node) if is_plain else None
        return self._containers[id(node)]

    def _read_container(self, node: Node) -> Container | None:
        members: dict[Name, Any] = {}
        required: list[Name] = []
        for part in (node, *(b for each in _nodes(node.get("allOf")) for b in self.branches(each))):
            if isinstance(properties := part.get("properties"), dict):
                members |= properties
                # The converter requires all that `allOf` brings.
                wanted = node.get("required") if part is node else [*properties]
                names = {str(name) for name in wanted} if isinstance(wanted, list) else set()
                required += (name for name in properties if name in names)
        others = node.get("additionalProperties")
        if members or isinstance(others, dict):
            return Container(
                "object", members | {OTHERS: {} if others is True else others}, required
            )
        items = node.get("items") or node.get("prefixItems")
        if isinstance(items, list):
            return Container("array", dict(enumerate(items)), [*range(len(items))])
        return Container("array", {OTHERS: items}, []) if isinstance(items, dict) else None

    def _nesting(self, node: Node, cycle: int | None) -> list[Node]:
        """Returns the branches that are objects or arrays: those in a cycle, or with None all."""
        found = (each for each in self.branches(node) if self.container(each))
        return [each for each in found if cycle in (None, self._cycles.get(id(each)))]

    def doubling_unions(self) -> list[tuple[Node, list[Node]]]:
        """Returns each union that has to be relaxed, with the branches that are to blame."""
        unions = {key: n for key, n in self._used.items() if _union_key(n) and "$ref" not in n}
        recursive = self._overlapping(unions, in_cycle=True)
        if recursive:
            return [(unions[key], branches) for key, branches in recursive.items()]
        if not self._too_many({key: self._nesting(node, None) for key, node in unions.items()}):
            return []
        overlapping = self._overlapping(unions, in_cycle=False)
        return [(unions[key], overlapping[key]) for key in self._too_many(overlapping)]

    def _overlapping(self, unions: dict[int, Node], *, in_cycle: bool) -> dict[int, list[Node]]:
        verdicts: dict[tuple[int, ...], bool] = {}
        found = {}
        for key, union in unions.items():
            cycle = self._cycles[key] if in_cycle else None
            branches = self._nesting(union, cycle)
            if (same := tuple(map(id, branches))) not in verdicts:
                verdicts[same] = self._doubles(branches, cycle)
            if verdicts[same]:
                found[key] = branches
        return found

    def _too_many(self, unions: dict[int, list[Node]]) -> list[int]:
        """Returns those past the limit, if each multiplies the stacks by its number of branches."""
        multiples: dict[int, int] = defaultdict(lambda: 1)  # of each cycle
        found = []
        for key, cycle in reversed(self._cycles.items()):
            inner = [self._cycles[each] for each in self._edges[key]]
            if key in unions and cycle not in inner:
                inner = [self._cycles[id(each)] for each in unions[key] if id(each) in self._cycles]
                multiples[cycle] = max([1, *(len(inner) * multiples[each] for each in inner)])
                found += [key] * (len(inner) > 1 and multiples[cycle] > _MAX_MULTIPLE)
            else:
                multiples[cycle] = max(multiples[each] for each in (cycle, *inner))
        return found

    def groups_of(self, union: Node, branches: list[Node]) -> list[list[Node]]:
        """Splits the branches of a union so that no two of different groups overlap."""
        cycle = self._cycles[id(union)]
        scope = cycle if all(self._cycles.get(id(each)) == cycle for each in branches) else None
        if (key := tuple(map(id, branches))) not in self._groups:
            groups: list[list[Node]] = []
            for branch in branches:
                joined, apart = [], []
                for group in groups:
                    if self._overlaps(branch, group, scope):
                        joined += group
                    else:
                        apart.append(group)
                groups = [*apart, [*joined, branch]]
            self._groups[key] = groups
        return self._groups[key]

    def _overlaps(self, branch: Node, group: list[Node], cycle: int | None) -> bool:
        kinds = {each.kind for each in map(self.container, (branch, group[0])) if each}
        return len(kinds) == 1 and any(self._doubles([other, branch], cycle) for other in group)

    def _doubles(self, branches: list[Node], cycle: int | None) -> bool:
        """Returns whether one text can lead two branches into the same object or array."""
        todo: list[Iterator[Pair]] = [combinations(branches, 2)]
        seen = set()
        while todo:
            for one, other in todo.pop():
                self._comparisons += 1
                if one is other or self._comparisons > _MAX_COMPARISONS:
                    return True
                if (key := (id(one), id(other))) in seen or key in self._harmless[cycle]:
                    continue
                seen.add(key)
                for members in self._side_by_side(one, other):
                    ours, theirs = (self._nesting(each, cycle) for each in members)
                    todo.append(product(ours, theirs))
        self._harmless[cycle] |= seen
        return False

    def _side_by_side(self, one: Node, other: Node) -> Iterator[Pair]:
        """Yields the members that two schemas may read at the same time."""
        ours, theirs = self.container(one), self.container(other)
        if not (ours and theirs and ours.kind == theirs.kind):
            return
        shorter, longer = sorted((ours.required, theirs.required), key=len)
        for place, name in enumerate(longer):
            left, right = ours.member(name), theirs.member(name)
            if left is None or right is None or (place < len(shorter) and shorter[place] != name):
                return
            yield left, right
            values = product(self.branches(left), self.branches(right))
            if not any(_may_be_equal(*pair) for pair in values):
                return
        for name in (ours.members.keys() | theirs.members.keys()) - set(longer):
            left, right = ours.member(name), theirs.member(name)
            if left is not None and right is not None:
                yield left, right
