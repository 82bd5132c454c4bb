"""A script that splits a large JSON body from its input into the small fields and the others.

It prints the small ones as an object on one line, then the others and a closing brace. For a body
that is refused, it prints the error as a list.

No padding can hide a field from the gateway's guards. Each field that is not part of the prompt
counts as small while they fit the bounds of an ordinary body, and a body is refused if one that
the guards read does not.
"""

import json
import sys
from pathlib import Path
from typing import Any

# The gateway parses a body whole within these bounds. Its values are counted by their commas.
LARGE_BYTES = 8 * 2**20
MANY_VALUES = 200_000
# The gateway reads these only where it must, and then in a thread.
PROMPT_FIELDS = ("messages", "input", "prompt", "system", "instructions", "content", "documents")
_SMALL_PROMPT_BYTES = 2**20
GUARDED_FIELDS = {
    *("tools", "tool_choice", "functions", "response_format", "json_schema", "grammar", "text"),
    *("output_config", "output_format", "extra_params", "lora", "stop", "grammar_triggers"),
    "chat_parser",
}
# With this few, a number or a flag always fits among the small fields.
_MAX_FIELDS = 1000
# Each takes up to 200 bytes once it is parsed.
_MAX_OBJECTS = 2_000_000


def _compact(value: object) -> bytes:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")  # half a surrogate pair, as JSON writes it


def _count_objects(body: dict[str, Any]) -> int:
    """Return the number of objects, lists and strings. Long lists of token ids are cheap."""
    count = 0
    level: list[Any] = [body]
    while level and count <= _MAX_OBJECTS:
        groups = (node.values() if isinstance(node, dict) else node for node in level)
        found = [item for group in groups for item in group if isinstance(item, (dict, list, str))]
        count += len(found)
        level = [item for item in found if not isinstance(item, str)]
    return count


def _split(body: dict[str, Any]) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Empty `body`, and return its small members and its large ones, as JSON."""
    members = {name: _compact({name: body.pop(name)})[1:-1] for name in list(body)}
    small: dict[str, bytes] = {}
    size = 0
    values = 0
    for name in sorted(members, key=lambda name: (name in PROMPT_FIELDS, len(members[name]))):
        member = members[name]
        most_bytes = _SMALL_PROMPT_BYTES if name in PROMPT_FIELDS else LARGE_BYTES
        commas = member.count(b",")
        if size + len(member) < most_bytes and values + commas <= MANY_VALUES:
            size += len(member) + 1
            values += commas
            small[name] = members.pop(name)
    return small, members


def main() -> None:
    sys.path.append(str(Path(__file__).parents[2]))
    from fixserve.errors import RequestError
    from fixserve.protocol.body import parse_body

    try:
        body = parse_body(sys.stdin.buffer.read())
        if len(body) > _MAX_FIELDS or _count_objects(body) > _MAX_OBJECTS:
            bounds = f"{_MAX_FIELDS:,} fields or {_MAX_OBJECTS:,} objects, lists and strings"
            raise RequestError(None, f"The body has over {bounds}. Send less.")
        small, large = _split(body)
        if hidden := sorted(GUARDED_FIELDS & large.keys()):
            bounds = f"{LARGE_BYTES // 2**20} MiB and {MANY_VALUES:,} values"
            message = (
                f"{hidden[0]} is too large. Keep the fields beside the prompt within {bounds}."
            )
            raise RequestError(None, message)
    except RequestError as error:
        print(json.dumps([str(error), error.code]))
        return
    sys.stdout.buffer.write(b"{%s}\n" % b",".join(small.values()))
    if large:
        sys.stdout.buffer.writelines((b",".join(large.values()), b"}"))


if __name__ == "__main__":
    main()
