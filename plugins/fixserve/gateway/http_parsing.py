"""Makes aiohttp's server take the requests that the bare servers take."""

from typing import Any

from aiohttp import http_parser, web_protocol

# These are above the 64 KB that Python's servers allow a line, or all headers together.
LIMITS: dict[str, Any] = {"max_line_size": 2**17, "max_field_size": 2**17, "max_headers": 1024}
# aiohttp refuses a second one of these, and the servers read the first.
_READ_ONCE = (b"content-type", b"user-agent", b"max-forwards", b"etag", b"server")


class _Parser(http_parser.HttpRequestParserPy):
    def parse_headers(self, lines: list[bytes]) -> Any:
        seen: set[bytes] = set()
        kept = []
        for line in lines:
            name = line.partition(b":")[0].lower()
            if not (name in _READ_ONCE and name in seen):
                kept.append(line)
            seen.add(name)
        if b"host" not in seen:
            kept.insert(0, b"Host: ")
        return super().parse_headers(kept)


def take_what_servers_take() -> None:
    """Give aiohttp a lenient parser. It has no such option, and its compiled one is final."""
    vars(web_protocol)["HttpRequestParser"] = _Parser
