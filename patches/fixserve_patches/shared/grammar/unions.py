"""Relaxes the unions of a schema that would double llama.cpp's stacks at each level.

Branches that overlap are merged into one that allows them all, so the reply has to be checked.
"""

import json
from collections import defaultdict
from itertools import count
from typing import Any

from fixserve_patches.shared.grammar.schema_limits import MAX_BYTES, Node, follow, objects_in
from fixserve_patches.shared.grammar.schemas import RELAXED
from fixserve_patches.shared.grammar.shapes import OTHERS, UNIONS, Container, Name, Shapes

# A merged branch can have such unions as members. After these rounds only its type is kept.
_MERGING_ROUNDS = 4


def without_doubling(schema: Any) -> Any:
    """Return the schema itself, or a relaxed copy. It must be within the limits on size."""
    if not isinstance(schema, dict):
        return schema
    text = json.dumps(schema)
    if '"$ref"' not in text:
        return schema
    copy = json.loads(text)
    merger = _Merger(copy)
    has_changed = _drop_repeated_types(copy)
    for round_ in count():
        shapes = Shapes(copy)
        unions = shapes.doubling_unions()
        if not unions:
            break
        merger.relax(shapes, unions, may_merge=round_ < _MERGING_ROUNDS)
        has_changed = True
    return copy if has_changed else schema


def _drop_repeated_types(root: Node) -> bool:
    """Keep one of each type that a list names twice, and return whether there was any.

    llama.cpp would read the two as separate branches.
    """
    found = False
    for node in objects_in(root):
        kinds = node.get("type")
        for kind in ("object", "array"):
            if isinstance(kinds, list) and kinds.count(kind) > 1:
                kinds[:] = [*(other for other in kinds if other != kind), kind]
                found = True
    return found


class _Merger:
    """Changes a schema in place. Each union stays readable, under a name that llama.cpp ignores."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._names: dict[frozenset[int], str] = {}
        self._room = MAX_BYTES // 8

    def relax(
        self, shapes: Shapes, unions: list[tuple[Node, list[Node]]], *, may_merge: bool
    ) -> None:
        relaxed = [
            self._relaxed_branches(shapes, union, overlapping, may_merge)
            for union, overlapping in unions
        ]
        for (union, _), branches in zip(unions, relaxed, strict=True):
            for key in union.keys() & UNIONS:
                union.setdefault(RELAXED + key, union.pop(key))
            union["anyOf"] = branches
        for node in objects_in(self._root):
            if isinstance(node.get("$ref"), str):
                node["$ref"] = self._moved(node["$ref"])

    def _moved(self, reference: str) -> str:
        """Return a reference that leads where it did before the unions on its way were renamed."""
        start, *steps = reference.split("/")
        for place, step in enumerate(steps):
            if step in UNIONS and RELAXED + step in (follow(self._root, steps[:place]) or ()):
                steps[place] = RELAXED + step
        return "/".join([start, *steps])

    def _relaxed_branches(
        self, shapes: Shapes, union: Node, overlapping: list[Node], may_merge: bool
    ) -> list[Node]:
        to_merge = set(map(id, overlapping))
        branches = [self._copy(each) for each in shapes.branches(union) if id(each) not in to_merge]
        for group in shapes.groups_of(union, overlapping):
            containers = [each for each in map(shapes.container, group) if each]
            kind = containers[0].kind
            if not (may_merge and self._room > 0):
                if {"type": kind} not in branches:
                    branches.append({"type": kind})
                continue
            key = frozenset(map(id, group))
            if key not in self._names:
                is_alone = len(group) == 1
                merged = self._copy(group[0]) if is_alone else self._merged(shapes, containers)
                self._names[key] = self._define(merged)
            branches.append({"$ref": f"#/$defs/{self._names[key]}"})
        return branches

    def _merged(self, shapes: Shapes, containers: list[Container]) -> Node:
        """Return one schema that allows whatever any of these objects or arrays allows."""
        kind = containers[0].kind
        members: dict[Name, list[Node]] = defaultdict(list)
        for container in containers:
            for name, member in container.members.items():
                members[name if kind == "object" else OTHERS].append(member)
        merged = {name: self._any_of(shapes, found) for name, found in members.items()}
        if kind == "array":
            return {"type": kind, "items": merged[OTHERS]}
        required = [name for name in merged if all(name in each.required for each in containers)]
        others = merged.pop(OTHERS, False)
        return {
            "type": kind,
            "properties": merged,
            "required": required,
            "additionalProperties": others,
        }

    def _any_of(self, shapes: Shapes, members: list[Node]) -> Node:
        by_branches = {frozenset(map(id, shapes.branches(each))): each for each in members}
        different = {json.dumps(each): each for each in by_branches.values()}
        copies = [self._copy(each) for each in different.values()]
        return copies[0] if len(copies) == 1 else {"anyOf": copies}

    def _copy(self, node: Node) -> Node:
        """Return a copy, or a schema for any value once the copies have taken up their room."""
        if self._room <= 0:
            return {}
        text = json.dumps(node)
        self._room -= len(text)
        copy: Node = json.loads(text)
        return copy

    def _define(self, schema: Node) -> str:
        """Add a schema to the root's `$defs`, and return its new name."""
        if not isinstance(self._root.get("$defs"), dict):
            self._root["$defs"] = {}
        names = (f"merged{number}" for number in count(1))
        name = next(name for name in names if name not in self._root["$defs"])
        self._root["$defs"][name] = schema
        return name
