"""Checks a reply against a schema, in a process of its own: a client's pattern can take forever."""

import asyncio
import json
import sys
from contextlib import suppress
from typing import Any

_TIMEOUT_SECONDS = 20


async def violation(schema: Any, text: str) -> str | None:
    """What is wrong with `text` as JSON of this schema, without quoting it."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, __file__, stdin=pipe, stdout=pipe
    )
    try:
        asked = process.communicate(json.dumps([schema, text]).encode())
        output, _ = await asyncio.wait_for(asked, _TIMEOUT_SECONDS)
        found: str | None = json.loads(output)
    except (asyncio.TimeoutError, ValueError):
        return f"it could not be checked within {_TIMEOUT_SECONDS} s"
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    return found


def _find(schema: Any, text: str) -> str | None:
    import jsonschema
    import referencing

    try:
        value = json.loads(text)
    except ValueError:
        return "it is not JSON"
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        # With an empty registry, a $ref is never fetched.
        error = next(kind(schema, registry=referencing.Registry()).iter_errors(value), None)
    except Exception as failure:
        return f"the schema cannot be applied to it ({type(failure).__name__})"
    if error is None:
        return None
    return f"{error.json_path} breaks {error.validator} {json.dumps(error.validator_value)[:80]}"


if __name__ == "__main__":
    import signal

    signal.alarm(_TIMEOUT_SECONDS)  # in case the gateway is gone by then
    print(json.dumps(_find(*json.load(sys.stdin))))
