"""A script that feeds hostile replies to the readers of calls, under caps on memory and time.

Its arguments are a group of replies, their size, and the share of them to read. It prints each
reply's name first, so the last line tells which one ended it.

The cap on time is many times what any reply needs, and a small part of what a megabyte would
need if it were read in quadratic time.
"""

import json
import random
import resource
import signal
import sys
from contextlib import suppress

from call_texts import MARKUP, TOOLS, WORDS, WRITERS
from ordinary_text import dialect_of

from fixserve import CallFormat
from fixserve.protocol.events import ToolCall
from fixserve_patches.shared.tool_calls.options import ToolOptions

MEMORY_BYTES = 2**30
CPU_SECONDS_A_REPLY = 40
# A template for each family, and for each kind of syntax that is learnt.
TEMPLATES = [
    "Qwen3.5-4B",
    "Qwen-Qwen3-0.6B",
    "GLM-4.7-Flash",
    "google-gemma-4-31B-it",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "meta-llama-Llama-3.1-8B-Instruct",
    "openai-gpt-oss-120b",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V4",
    "MiniMax-M1",
    "MiniMax-M2",
    "LFM2.5-VL",
]
OPTIONS = ToolOptions({**TOOLS, "probe_tool": {"properties": {"third_key": {"type": "array"}}}})


def awkward_values(dialect, size):
    """Yield whole calls whose last argument is nested, huge, or no JSON."""
    call = dialect.call("value")
    depths = [*range(100, 1600, 150), *range(940, 1000, 4), size // 8]
    values = {f"depth {depth}": "[" * depth + "]" * depth for depth in depths}
    values["nested objects"] = '{"a":' * 5000 + "1" + "}" * 5000
    values["unclosed"] = "[" * size
    values["digits"] = "9" * size
    values["decimals"] = "0." + "9" * size
    values["signs"] = "[" + "-" * 50_000 + "1]"
    values["a sum"] = "[" + "1+" * 30_000 + "1]"
    values["a long list"] = "[" + "0," * (size // 20) + "0]"
    for word in ("1e999", "[1e999]", "NaN", "[NaN]", "{1, 2}", "[b'x']", "[1j]", "[\0]", "9**9**9"):
        values[word] = word
    for name, value in values.items():
        yield name, dialect.start + call.replace("7531", value)


def repeated_marks(dialect, size):
    """Yield replies that repeat a part of a call, or stop inside one and repeat a character."""
    call = dialect.call("value")
    chance = random.Random(call)
    ends = [*chance.sample(range(1, len(call)), 3), call.index("probe_tool"), len(call) - 1]
    for end in ends:
        yield f"{call[:end]!r} repeated", dialect.start + call[:end] * (size // end)
        for filler in (" ", "\n", "a"):
            yield f"{call[:end]!r} and {filler!r}", dialect.start + call[:end] + filler * size + "."
    broken = call.replace("7531", "75,,")
    for lead in ("", "```\n", "` ", "> ", "<think>"):
        for part in (call, f"{call} is ", broken, f"{broken[:-12]}\n"):
            yield f"{lead!r} and {part!r}", dialect.start + lead + part * (size // len(part))


def repeated_prose(dialect, size):
    for part in (
        "`",
        "``` ",
        "```\n",
        "~",
        "<",
        "[",
        " ",
        "\n",
        "> ",
        "- ",
        "1",
        ":```a",
        "<think>",
    ):
        yield repr(part), dialect.start + part * (size // len(part)) + dialect.call("value")


def jumbles(dialect, size):
    call = dialect.call("value")
    chance = random.Random(call)
    parts = [*MARKUP, *WORDS, *(write("run", {"text": "x"}) for write in WRITERS.values()), call]
    for number in range(size // 1000):
        cuts = [sorted(chance.sample(range(len(call) + 1), 2)) for _ in range(6)]
        own = [call[start:end] for start, end in cuts] + [call[:end] for _, end in cuts]
        yield f"jumble {number}", "".join(chance.choices(parts + own * 3, k=chance.randrange(30)))


GROUPS = {f.__name__: f for f in (awkward_values, repeated_marks, repeated_prose, jumbles)}


def parser_like_a_servers(dialect):
    """Return a format with the template's outer tags, whose parser may give any Python value."""
    tags = dialect.markup.tags
    call = dialect.call("value")
    openings = [tag for tag in tags if call.startswith(tag)]
    closings = [tag for tag in tags if call.endswith(tag)]

    def parse(text):
        if "7531" not in text and len(text) > 200:
            raise ValueError("no call")
        return {"name": "probe_tool", "arguments": {"third_key": {1} if "{1" in text else 1}}

    return CallFormat(openings[0], "".join(closings[:1]), parse) if openings else None


def read(dialect, own, text, step, is_cut):
    reader = dialect.markup.reader("fuzz.tool-calls", dialect.prompt_end, OPTIONS, own)
    pieces = []
    for start in range(0, len(text), step):
        pieces += reader.feed(text[start : start + step])
    pieces += reader.finish(is_cut=is_cut)
    for call in (piece for piece in pieces if isinstance(piece, ToolCall)):
        # With `int` for them, NaN and Infinity raise.
        assert isinstance(json.loads(call.arguments, parse_constant=int), dict)


def main(group, size, share):
    dialects = {template: dialect_of(template) for template in TEMPLATES}
    with suppress(ValueError):  # macOS has no such cap
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    chance = random.Random(group)
    for template, dialect in dialects.items():
        for name, text in GROUPS[group](dialect, size):
            if chance.random() >= share:
                continue
            own = chance.choice([None, parser_like_a_servers(dialect)])
            step = chance.choice([61, len(text) + 1])
            is_cut = chance.random() < 0.5
            print(f"{template}: {name}, step={step}, own={bool(own)}, cut={is_cut}", flush=True)
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_A_REPLY)  # its signal ends the process
            read(dialect, own, text, step, is_cut)
    print("done")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
