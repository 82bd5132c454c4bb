"""Characters that a server could lose on their way from the model to the client."""

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.helper import CHAT, TOOLS
from fixserve_compat.agents.scripted import after_thinking, qwen_call, scripted_model

_WITH_NUL = "a\0b \u0100\0\0c"
_CALL = "CUE_CALL"


def nul_in_a_reply(lab: Lab) -> Evidence:
    """The model writes NULs beside a real "Ā", in its answer and in a call."""
    scripts = {
        "": after_thinking("Bytes.", _WITH_NUL),
        _CALL: after_thinking("A call.", qwen_call("look", path=_WITH_NUL, depth="2")),
    }
    calls = [("look", {"path": _WITH_NUL, "depth": 2})]
    with asking(lab, model=scripted_model(scripts), gateway=False) as ask:
        for stream in (False, True):
            said = ask(CHAT, f"Hi, {stream}", stream=stream)
            yield Check.equal(f"stream={stream}: the text", said.text, _WITH_NUL)
            said = ask(CHAT, f"{_CALL} {stream}", stream=stream, tools=TOOLS)
            yield Check.equal(f"stream={stream}: the call", said.calls, calls)


CASES = [Case("mlx-lm.nul-characters", nul_in_a_reply)]
