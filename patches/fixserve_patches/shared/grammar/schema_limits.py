"""States how large and how deep a JSON schema may be before native code sees it.

llguidance and llama.cpp recurse once for each level of a schema, through its references too, and
expand its unions. Past these limits that overflows a stack, or does not end.
"""

import graphlib
import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

MAX_BYTES = 2**20
MAX_DEPTH = 500
MAX_VALUES = 100_000
MAX_TARGETS = 1000
MAX_READINGS = 1000
# A constant soon differs from the others, and is then not read on.
CONSTANTS_PER_READING = 20
MAX_NAME_BYTES = 1000
MAX_OPTIONAL = 500
# These count over the whole schema, since `allOf` can join them into one object.
MAX_ENTRIES = {"properties": 5000, "required": 5000, "prefixItems": 5000, "patternProperties": 64}

_UNIONS = ("anyOf", "oneOf", "allOf")

Node = dict[str, Any]


class SchemaLimitError(ValueError):
    """A schema is past a limit. The message says which, as a clause that starts with "it"."""


def check_limits(schema: Any, max_depth: int = MAX_DEPTH) -> None:
    """Raise SchemaLimitError unless native code can safely compile the schema."""
    if len(json.dumps(schema)) > MAX_BYTES:
        raise SchemaLimitError(f"it is over {MAX_BYTES // 2**20} MiB long")
    if not isinstance(schema, dict):
        return
    graph = _Graph(schema)
    graph.check_sizes()
    if graph.is_deeper_than(max_depth):
        raise SchemaLimitError(f"it nests over {max_depth} objects deep, through its references")
    if graph.has_empty_cycle():
        raise SchemaLimitError("it refers to itself with no object or array in between")
    if graph.most_readings() > MAX_READINGS:
        raise SchemaLimitError(f"it has over {MAX_READINGS:,} alternatives for one value")


def is_within_limits(schema: Any, max_depth: int = MAX_DEPTH) -> bool:
    try:
        check_limits(schema, max_depth)
    except SchemaLimitError:
        return False
    return True


@dataclass
class _Part:
    """A value of the schema with all that it holds, but without following references.

    `depth` counts objects. `targets` are the ids of those that the references in it lead to.
    """

    depth: int
    targets: frozenset[int]


class _Graph:
    """The objects of a schema, and where their references lead.

    Every object counts, whatever keyword holds it, since a reference can point anywhere.
    """

    def __init__(self, root: Node) -> None:
        self._root = root
        self._nodes = objects_in(root)
        self._target_of: dict[int, Node] = {}
        self._has_anchors = False
        for node in self._nodes:
            self._note_reference(node)
        self._parts: dict[int, _Part] = {}
        self._readings: dict[int, float] = {}

    def _note_reference(self, node: Node) -> None:
        own_id = "id" if "draft-04" in str(self._root.get("$schema")) else "$id"
        if node is not self._root and isinstance(node.get(own_id), str):
            self._has_anchors = True  # a pointer inside it starts from there
        reference = node.get("$ref")
        if not isinstance(reference, str):
            return
        if reference != "#" and not reference.startswith("#/"):
            self._has_anchors = True
            return
        steps = reference.split("/")[1:]
        # llama.cpp takes a step as it is written, and llguidance undoes its escapes.
        decoded = [unquote(step).replace("~1", "/").replace("~0", "~") for step in steps]
        written = follow(self._root, steps)
        meant = follow(self._root, decoded)
        if written is not None and meant is not None and written is not meant:
            self._has_anchors = True
        target = meant if written is None else written
        if target is not None:
            self._target_of[id(node)] = target

    def check_sizes(self) -> None:
        entries: Counter[str] = Counter()
        for node in self._nodes:
            names = [*node, node["$ref"]] if isinstance(node.get("$ref"), str) else node
            if any(len(name.encode(errors="replace")) > MAX_NAME_BYTES for name in names):
                raise SchemaLimitError(f"it has a name of over {MAX_NAME_BYTES:,} bytes")
            for keyword in MAX_ENTRIES.keys() & node.keys():
                if isinstance(node[keyword], (dict, list)):
                    entries[keyword] += len(node[keyword])
            if len(_properties(node).keys() - _required(node)) > MAX_OPTIONAL:
                raise SchemaLimitError(f"an object in it has over {MAX_OPTIONAL} optional keys")
        for keyword, count in entries.items():
            if count > MAX_ENTRIES[keyword]:
                raise SchemaLimitError(f"it has over {MAX_ENTRIES[keyword]:,} entries of {keyword}")
        if len({id(target) for target in self._target_of.values()}) > MAX_TARGETS:
            raise SchemaLimitError(f"it refers to over {MAX_TARGETS:,} definitions")

    def is_deeper_than(self, limit: int) -> bool:
        """Return whether a walk that enters each definition at most once may go deeper."""
        references = sum(1 for node in self._nodes if isinstance(node.get("$ref"), str))
        if self._part(self._root).depth * (references + 1) <= limit:
            return False
        # With anchors, any reference may lead anywhere.
        return self._has_anchors or self._depth() > limit

    def _depth(self) -> int:
        starts = (self._root, *self._target_of.values())
        parts = {id(start): self._part(start) for start in starts}
        # Definitions that reach the same ones refer to each other, and a walk may pass all of them.
        groups: dict[frozenset[int], list[int]] = defaultdict(list)
        for start in parts:
            groups[_reachable(start, parts)].append(start)
        depths: dict[int, int] = {}
        # A group reaches more than any group that it leads to, so those come first.
        for reached in sorted(groups, key=len):
            members = groups[reached]
            own = sum(parts[member].depth for member in members)
            targets = (target for member in members for target in parts[member].targets)
            beyond = max((depths.get(target, 0) for target in targets), default=0)
            for member in members:
                depths[member] = own + beyond
        return depths[id(self._root)]

    def _part(self, value: Node | list[Any]) -> _Part:
        if id(value) not in self._parts:
            items = value.values() if isinstance(value, dict) else value
            inner = [self._part(item) for item in items if isinstance(item, (dict, list))]
            own = [id(self._target_of[id(value)])] if id(value) in self._target_of else []
            depth = max((part.depth for part in inner), default=0)
            if isinstance(value, dict):
                depth += 1
            targets = frozenset(own).union(*(part.targets for part in inner))
            self._parts[id(value)] = _Part(depth, targets)
        return self._parts[id(value)]

    def _branches(self, node: Node) -> list[Node]:
        """Return the schemas that apply to the same value as this one."""
        unions = (node[key] for key in _UNIONS if isinstance(node.get(key), list))
        branches = [branch for union in unions for branch in union if isinstance(branch, dict)]
        return [*branches, self._target_of[id(node)]] if id(node) in self._target_of else branches

    def has_empty_cycle(self) -> bool:
        """Return whether a schema leads back to itself without entering an object or array."""
        edges = {id(node): [id(each) for each in self._branches(node)] for node in self._nodes}
        try:
            graphlib.TopologicalSorter(edges).prepare()
        except graphlib.CycleError:
            return True
        return False

    def most_readings(self) -> float:
        return max(map(self._readings_of, self._nodes))

    def _readings_of(self, node: Node) -> float:
        """Return in how many ways a parser may have to read the start of a value at once."""
        if id(node) not in self._readings:
            self._readings[id(node)] = 1  # for a recursive schema, which leads back here
            count = _count_constants(node) / CONSTANTS_PER_READING
            for inner in (*self._branches(node), *_first_member(node)):
                count += self._readings_of(inner)
            self._readings[id(node)] = count or 1
        return self._readings[id(node)]


def _count_constants(node: Node) -> int:
    if isinstance(node.get("enum"), list):
        return len(node["enum"])
    return 1 if "const" in node else 0


def objects_in(root: Node) -> list[Node]:
    """Return every object in a schema. Raise SchemaLimitError if it has too many values."""
    values: list[Any] = [root]
    for value in values:
        if isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
        if len(values) > MAX_VALUES:
            raise SchemaLimitError(f"it has over {MAX_VALUES:,} values")
    return [value for value in values if isinstance(value, dict)]


def follow(root: Node, steps: list[str]) -> Node | None:
    """Return the object at the steps of a JSON pointer, or None if there is none."""
    place: Any = root
    for step in steps:
        try:
            place = place[int(step) if isinstance(place, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
    return place if isinstance(place, dict) else None


def _reachable(start: int, parts: dict[int, _Part]) -> frozenset[int]:
    found = {start}
    newest = {start}
    while newest:
        newest = set[int]().union(*(parts[each].targets for each in newest)) - found
        found |= newest
    return frozenset(found)


def _properties(node: Node) -> Node:
    return node["properties"] if isinstance(node.get("properties"), dict) else {}


def _required(node: Node) -> set[str]:
    names = node["required"] if isinstance(node.get("required"), list) else []
    return {name for name in names if isinstance(name, str)}


def _first_member(node: Node) -> list[Node]:
    """Return the schema of the value with which an object or an array has to begin, if any."""
    required = _required(node)
    members = [part for name, part in _properties(node).items() if name in required]
    if isinstance(node.get("prefixItems"), list):
        members += node["prefixItems"]
    if node.get("minItems"):
        members.append(node.get("items"))
    return [member for member in members[:1] if isinstance(member, dict)]
