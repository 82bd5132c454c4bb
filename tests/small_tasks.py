"""Ten one-line bugs, and an agent's loop in which a model reads, edits and runs their files."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass, field

from fixserve.protocol.openai import tool_call
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, user
from fixserve_compat.agents.running import without_network
from fixserve_compat.agents.slips import limited

# Each has a function with its bug, and what must hold once that is mended.
TASKS = {
    "add": ("def add(a, b):\n    return a - b", "add(2, 3) == 5"),
    "double": ("def double(x):\n    return x * 3", "double(4) == 8"),
    "is_even": ("def is_even(n):\n    return n % 2 == 1", "is_even(4)"),
    "largest": ("def largest(items):\n    return min(items)", "largest([1, 5]) == 5"),
    "shout": ("def shout(text):\n    return text.lower()", "shout('a') == 'A'"),
    "first": ("def first(items):\n    return items[1]", "first([7, 8]) == 7"),
    "square": ("def square(x):\n    return x + x", "square(3) == 9"),
    "count": ("def count(items):\n    return len(items) + 1", "count([1]) == 1"),
    "negate": ("def negate(x):\n    return x", "negate(2) == -2"),
    "half": ("def half(x):\n    return x / 4", "half(8) == 4"),
}
SYSTEM = (
    "You are a coding agent. Reply with exactly one tool call and nothing else, then wait for its "
    "result. First read the file, then edit it, then run it. /no_think"
)
TOOLS = {
    "read": ("Return a file's text.", ["path"]),
    "edit": ("Replace old with new in a file.", ["path", "old", "new"]),
    "run": ("Run a Python file.", ["path"]),
}
MOST_TURNS = 4
_CALL_IN_TEXT = re.compile(
    rf"<tool_call>\s*\{{.*\}}\s*</tool_call>|\b({'|'.join(TOOLS)})\(\{{", re.S
)


@dataclass
class Outcome:
    """`lost` counts the replies with a call that stayed in their text."""

    is_mended: bool = False
    calls: list = field(default_factory=list)
    lost: int = 0


def set_up(name, folder):
    """Write a task's file, and return what the model is asked."""
    function, check = TASKS[name]
    (folder / f"{name}.py").write_text(f"{function}\n\nassert {check}\n")
    return f"Read {name}.py. Then fix its return statement, so that the assert passes."


def is_mended(name, folder):
    path = folder / f"{name}.py"
    return f"assert {TASKS[name][1]}" in path.read_text() and _run(path) == "It passed."


def _run(path):
    command = without_network([sys.executable, "-I", path.name])
    try:
        done = subprocess.run(command, cwd=path.parent, env={}, capture_output=True, timeout=20)
    except subprocess.TimeoutExpired:
        return "It did not end."
    return done.stderr.decode().splitlines()[-1] if done.returncode else "It passed."


def _result_of(name, arguments, folder):
    if name not in TOOLS or not set(TOOLS[name][1]) <= set(arguments):
        return "There is no such tool, or an argument is missing."
    path = next((each for each in folder.iterdir() if each.name == arguments["path"]), None)
    if path is None:
        return "There is no such file."
    if name == "edit":
        if not arguments["old"] or arguments["old"] not in path.read_text():
            return "The file does not have that old text."
        path.write_text(path.read_text().replace(arguments["old"], arguments["new"], 1))
        return "Edited."
    return path.read_text() if name == "read" else _run(path)


def _tools_for(route):
    tools = []
    for name, (description, keys) in TOOLS.items():
        properties = {key: {"type": "string"} for key in keys}
        schema = {"type": "object", "properties": properties, "required": keys}
        function = {"name": name, "description": description, "parameters": schema}
        forms = {
            CHAT: {"type": "function", "function": function},
            MESSAGES: {"name": name, "description": description, "input_schema": schema},
            RESPONSES: {"type": "function", **function},
        }
        tools.append(forms[route])
    return tools


def turns_in_the_api(route, text, calls):
    """Return the turns for a reply's `calls`, each an id, a name, its arguments and its result."""
    if route == CHAT:
        listed = [tool_call(key, name, json.dumps(given)) for key, name, given, _ in calls]
        results = [{"role": "tool", "tool_call_id": c[0], "content": c[3]} for c in calls]
        return [{"role": "assistant", "content": text, "tool_calls": listed}, *results]
    if route == MESSAGES:
        blocks = [{"type": "text", "text": text}] if text else []
        blocks += [{"type": "tool_use", "id": c[0], "name": c[1], "input": c[2]} for c in calls]
        results = [{"type": "tool_result", "tool_use_id": c[0], "content": c[3]} for c in calls]
        return [{"role": "assistant", "content": blocks}, user(results)]
    items = [{"role": "assistant", "content": text}] if text else []
    for key, name, given, _ in calls:
        items.append(
            {"type": "function_call", "call_id": key, "name": name, "arguments": json.dumps(given)}
        )
    return items + [
        {"type": "function_call_output", "call_id": c[0], "output": c[3]} for c in calls
    ]


def turns_in_the_models_markup(route, text, calls):
    """Return the same as a client would write it that knows how SmolLM3 calls."""
    objects = (json.dumps({"name": name, "arguments": given}) for _, name, given, _ in calls)
    written = [f"<tool_call>\n{each}\n</tool_call>" for each in objects]
    reply = {"role": "assistant", "content": "\n".join(filter(None, [text, *written]))}
    return [reply, *(user(result) for *_, result in calls)]


def work_on(name, ask, route, folder, turns_for=turns_in_the_api):
    """Let the model work on a task until it makes no more calls."""
    history = [user(set_up(name, folder))]
    body = {"tools": _tools_for(route), "stream": True, **limited(route, 120)}
    if route == CHAT:
        history.insert(0, {"role": "system", "content": SYSTEM})
    else:
        body["system" if route == MESSAGES else "instructions"] = SYSTEM
    outcome = Outcome()
    for _ in range(MOST_TURNS):
        said = ask(route, history, **body)
        outcome.lost += bool(_CALL_IN_TEXT.search(said.text))
        calls = [
            (f"call_{len(history)}_{place}", tool, given, _result_of(tool, given, folder))
            for place, (tool, given) in enumerate(said.calls)
            if isinstance(given, dict)
        ]
        outcome.calls += [call[1] for call in calls]
        outcome.is_mended = is_mended(name, folder)
        if not calls or (outcome.is_mended and outcome.calls[-1] == "run"):
            break
        history += turns_for(route, said.text, calls)
    return outcome
