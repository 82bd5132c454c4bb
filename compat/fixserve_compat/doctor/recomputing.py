"""How many prompt tokens does each kind of turn compute?"""

from collections.abc import Iterator
from typing import Any

from fixserve_compat.chats import Messages, computed_tokens, edited
from fixserve_compat.doctor.findings import Finding
from fixserve_compat.doctor.patient import Patient
from fixserve_compat.workloads import words

# For a template's own tokens, and for servers that keep their state only every 64 tokens.
_ALLOWANCE = 110


def _turns(nonce: str) -> list[tuple[str, Messages]]:
    chat: Messages = [{"role": "system", "content": f"{nonce} {words(160)}"}]
    for turn in range(3):
        chat += [{"role": "assistant", "content": words(70, turn)}] * bool(turn)
        chat.append({"role": "user", "content": f"Part {turn}: {words(70, turn + 5)}"})
    longer = [
        *chat,
        {"role": "assistant", "content": "Noted."},
        {"role": "user", "content": "Go on."},
    ]
    return [
        ("a resumed chat", chat),
        ("the next turn", longer),
        ("the same again", longer),
        ("an edit of the third message from the user", edited(chat, "user", 3)),
        ("a new chat with that system prompt", edited(chat, "user", 1)),
    ]


def _finding(patient: Patient, question: str, settings: dict[str, Any]) -> Finding:
    evidence, wasted, cached = list[str](), False, 0
    for index, (name, messages) in enumerate(_turns(patient.nonce())):
        reply = patient.ask(messages, max_tokens=1, **settings)
        if not reply.ok:
            failed = [*evidence, f"{name} fails: {reply}"]
            return Finding(
                question, "fault" if index else "cannot tell", failed, {"*": "checkpoint-rescue"}
            )
        if reply.cached_tokens is None:
            return Finding(question, "cannot tell", ["Replies do not say how much was cached."])
        computed, cached = computed_tokens(reply), cached + reply.cached_tokens
        evidence.append(f"{name}: {computed} of {reply.usage['prompt_tokens']} tokens")
        wasted |= index > 0 and computed > _ALLOWANCE
    if patient.kind == "mlx-vlm" and not cached:
        return Finding(
            question, "cannot tell", ["Its prompt cache is off. APC_ENABLED=1 turns it on."]
        )
    return Finding(question, "fault" if wasted else "sound", evidence, {"*": "checkpoint-rescue"})


def recomputed_tokens(patient: Patient) -> Iterator[Finding]:
    yield _finding(patient, "Are prompt tokens computed again without need?", {})
    if patient.kind == "mlx-lm":
        yield _finding(patient, "Are they, for requests with a seed?", {"seed": 1})
