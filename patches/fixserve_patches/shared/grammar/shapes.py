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
# Once this many comparisons are spent, each further union is relaxed without being examined.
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
    """Return the JSON text of each value of a `const` or `enum`, or None if it has neither."""
    values = [node["const"]] if "const" in node else node.get("enum")
    return set(map(json.dumps, values)) if isinstance(values, list) else None


def _may_be_equal(one: Node, other: Node) -> bool:
    """Return whether one value might fit both schemas, going by their constants and types."""
    ours = _constants(one)
    theirs = _constants(other)
    if ours is not None and theirs is not None:
        return bool(ours & theirs)
    our_type = one.get("type")
    their_type = other.get("type")
    if not (isinstance(our_type, str) and isinstance(their_type, str)):
        return True
    return our_type.replace("integer", "number") == their_type.replace("integer", "number")


class Container:
    """An object or an array as llama.cpp writes it: the `required` members first, in order."""

    def __init__(self, kind: str, members: dict[Name, Any], required: list[Name]) -> None:
        self.kind = kind
        self.members = {name: part for name, part in members.items() if isinstance(part, dict)}
        self.required = required

    def member(self, name: Name) -> Node | None:
        return self.members.get(name, self.members.get(OTHERS))


class Shapes:
    """Works out what a document's schemas allow, as far as llama.cpp's converter reads them."""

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
        """Return the target of a reference, or the direct branches of a union."""
        reference = node.get("$ref")
        if isinstance(reference, str):
            return _nodes([follow(self._root, reference.split("/")[1:])])
        key = _union_key(node)
        return _nodes(node[key]) if key else []

    def branches(self, node: Node) -> list[Node]:
        """Return the schemas that a value may have, with references and unions spelled out."""
        if id(node) not in self._branches:
            found = {}
            todo = [node]
            while todo:
                each = todo.pop()
                if id(each) not in found:
                    found[id(each)] = each
                    todo += reversed(self._choices(each))
            self._branches[id(node)] = [each for each in found.values() if not self._choices(each)]
        return self._branches[id(node)]

    def container(self, node: Node) -> Container | None:
        """Return the object or array that a schema describes, or None for any other schema."""
        if id(node) not in self._containers:
            is_plain = not self._choices(node) and _constants(node) is None
            self._containers[id(node)] = self._read_container(node) if is_plain else None
        return self._containers[id(node)]

    def _read_container(self, node: Node) -> Container | None:
        members: dict[Name, Any] = {}
        required: list[Name] = []
        parts = [node]
        for each in _nodes(node.get("allOf")):
            parts += self.branches(each)
        for part in parts:
            properties = part.get("properties")
            if isinstance(properties, dict):
                members.update(properties)
                # The converter requires all that `allOf` brings.
                wanted = node.get("required") if part is node else list(properties)
                names = {str(name) for name in wanted} if isinstance(wanted, list) else set()
                required += [name for name in properties if name in names]
        others = node.get("additionalProperties")
        if members or isinstance(others, dict):
            members[OTHERS] = {} if others is True else others
            return Container("object", members, required)
        items = node.get("items") or node.get("prefixItems")
        if isinstance(items, list):
            return Container("array", dict(enumerate(items)), list(range(len(items))))
        return Container("array", {OTHERS: items}, []) if isinstance(items, dict) else None

    def _nesting(self, node: Node, cycle: int | None) -> list[Node]:
        """Return the branches that are objects or arrays: those in a cycle, or with None all."""
        found = (each for each in self.branches(node) if self.container(each))
        return [each for each in found if cycle in (None, self._cycles.get(id(each)))]

    def doubling_unions(self) -> list[tuple[Node, list[Node]]]:
        """Return each union that has to be relaxed, with the branches that are to blame."""
        unions = {
            key: node for key, node in self._used.items() if _union_key(node) and "$ref" not in node
        }
        recursive = self._overlapping(unions, in_cycle=True)
        if recursive:
            return [(unions[key], branches) for key, branches in recursive.items()]
        if not self._too_many({key: self._nesting(node, None) for key, node in unions.items()}):
            return []
        overlapping = self._overlapping(unions, in_cycle=False)
        return [(unions[key], overlapping[key]) for key in self._too_many(overlapping)]

    def _overlapping(self, unions: dict[int, Node], *, in_cycle: bool) -> dict[int, list[Node]]:
        """Return the nesting branches of each union in which one text can follow two of them."""
        verdicts: dict[tuple[int, ...], bool] = {}
        found = {}
        for key, union in unions.items():
            cycle = self._cycles[key] if in_cycle else None
            branches = self._nesting(union, cycle)
            identity = tuple(map(id, branches))
            if identity not in verdicts:
                verdicts[identity] = self._doubles(branches, cycle)
            if verdicts[identity]:
                found[key] = branches
        return found

    def _too_many(self, unions: dict[int, list[Node]]) -> list[int]:
        """Return those past the limit, if each multiplies the stacks by its number of branches."""
        multiples: dict[int, int] = defaultdict(lambda: 1)  # of each cycle
        found = []
        for key, cycle in reversed(self._cycles.items()):
            inner = [self._cycles[each] for each in self._edges[key]]
            if key in unions and cycle not in inner:
                inner = [self._cycles[id(each)] for each in unions[key] if id(each) in self._cycles]
                multiples[cycle] = max([1, *(len(inner) * multiples[each] for each in inner)])
                if len(inner) > 1 and multiples[cycle] > _MAX_MULTIPLE:
                    found.append(key)
            else:
                multiples[cycle] = max(multiples[each] for each in (cycle, *inner))
        return found

    def groups_of(self, union: Node, branches: list[Node]) -> list[list[Node]]:
        """Split the branches of a union so that no two of different groups overlap."""
        cycle = self._cycles[id(union)]
        scope = cycle if all(self._cycles.get(id(each)) == cycle for each in branches) else None
        key = tuple(map(id, branches))
        if key not in self._groups:
            groups: list[list[Node]] = []
            for branch in branches:
                joined = []
                apart = []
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
        """Return whether one text can lead two branches into the same object or array."""
        todo: list[Iterator[Pair]] = [combinations(branches, 2)]
        seen = set()
        while todo:
            for one, other in todo.pop():
                self._comparisons += 1
                if one is other or self._comparisons > _MAX_COMPARISONS:
                    return True
                key = (id(one), id(other))
                if key in seen or key in self._harmless[cycle]:
                    continue
                seen.add(key)
                for left, right in self._side_by_side(one, other):
                    todo.append(product(self._nesting(left, cycle), self._nesting(right, cycle)))
        self._harmless[cycle] |= seen
        return False

    def _side_by_side(self, one: Node, other: Node) -> Iterator[Pair]:
        """Yield the members that two schemas may read at the same time."""
        ours = self.container(one)
        theirs = self.container(other)
        if not (ours and theirs and ours.kind == theirs.kind):
            return
        shorter, longer = sorted((ours.required, theirs.required), key=len)
        for place, name in enumerate(longer):
            left = ours.member(name)
            right = theirs.member(name)
            if left is None or right is None or (place < len(shorter) and shorter[place] != name):
                return
            yield left, right
            values = product(self.branches(left), self.branches(right))
            if not any(_may_be_equal(*pair) for pair in values):
                return  # this member tells the two apart
        for name in (ours.members.keys() | theirs.members.keys()) - set(longer):
            left = ours.member(name)
            right = theirs.member(name)
            if left is not None and right is not None:
                yield left, right
