"""A script that splits a large JSON body from its input into the small fields and the others.

It prints the small ones as an object on one line, then the others and a closing brace. For a body
that is refused, it prints the error as a list.
"""

import json
import sys
from pathlib import Path

_SMALL_BYTES = 2**20


def _compact(value: object) -> bytes:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")  # half a surrogate pair, as JSON writes it


def main() -> None:
    sys.path.append(str(Path(__file__).parents[2]))
    from fixserve.errors import RequestError
    from fixserve.protocol.body import parse_body

    try:
        body = parse_body(sys.stdin.buffer.read())
    except RequestError as error:
        print(json.dumps([str(error), error.code]))
        return
    members = sorted((_compact({name: body.pop(name)})[1:-1] for name in list(body)), key=len)
    count = total = 0
    while count < len(members) and (total := total + len(members[count])) <= _SMALL_BYTES:
        count += 1
    sys.stdout.buffer.write(b"{%s}\n" % b",".join(members[:count]))
    if count < len(members):
        sys.stdout.buffer.writelines((b",".join(members[count:]), b"}"))


if __name__ == "__main__":
    main()
