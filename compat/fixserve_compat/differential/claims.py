"""The differences that fixes are meant to make. Any other is a harm.

A claim is declared here, for a kind of request and a kind of change. That a fix has acted on a
request excuses nothing.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from fixserve_compat.differential.answers import UNFINISHED, Answer
from fixserve_compat.differential.wire import Question


@dataclass(frozen=True)
class Completion:
    """Fields that `fix` may add to any reply of some routes. It may also alter the `changed`."""

    fix: str
    routes: str
    added: str
    changed: str = "$^"
    where: str = ""

    def allows(self, release: str, path: str, place: str, bare: Answer) -> bool:
        places = self.changed if place in bare.values else f"{self.added}|{self.changed}"
        is_here = re.match(self.where, release) and re.search(self.routes, path)
        return bool(is_here and re.search(places, place))


_OLDER_BUILD = r"llama-server \d+$"
_ECHOED = "instructions|max_output_tokens|parallel_tool_calls|temperature|tool_choice|tools|text"
_REQUIRED = r"output_index|content_index|summary_index|_tokens_details|\.model$|\.object$|\.status$"
COMPLETIONS = (
    Completion(
        "model-list", "/models$", r"^\.data\.(context_length|max_model_len|default|owned_by)"
    ),
    Completion("model-list", "/models$", r"^\.data\.created"),
    Completion("joinable-streams", "/completions", r"\.logprobs\.content", r"^\.object$", "mlx-lm"),
    Completion("responses-api", "/responses$", rf"(^|\.response)\.({_ECHOED})\b|{_REQUIRED}"),
    Completion("responses-api", "/responses$", r"\.incomplete_details|\.role$", r"\.tools\["),
    Completion(
        "responses-api", "/responses$", "$^", r"\.status$|completed]\.type$", "llama-server"
    ),
    Completion("responses-api", "/responses$", "$^", r"^\[response\.\w+_progress]", "mlx-vlm"),
)


@dataclass
class Difference:
    """`ask_bare(question, cold)` asks the bare server again, or else a new one."""

    release: str
    question: Question
    bare: Answer
    patched: Answer
    ask_bare: Callable[[Question, bool], Answer]
    _cold: dict[bool, Answer] = field(default_factory=dict)

    def cold(self, *, twin: bool = False) -> Answer:
        if twin not in self._cold:
            self._cold[twin] = self.ask_bare(self._twin() if twin else self.question, True)
        return self._cold[twin]

    def answers_to_the_twin(self) -> Iterator[Answer]:
        """A new server is started only if the first answer does not do."""
        yield self.ask_bare(self._twin(), False)
        yield self.cold(twin=True)

    def _twin(self) -> Question:
        return replace(self.question, body=self.question.twin or self.question.body, manner="plain")

    def equals(self, other: Answer) -> bool:
        """Whether the patched server's answer is as good as the same."""
        if (other.status, other.ok) != (self.patched.status, self.patched.ok):
            return False
        places = other.differences(self.patched) if self.question.greedy else ()
        return all(self.completing(other, place) for place in places)

    def completing(self, other: Answer, place: str) -> str | None:
        """The fix that accounts for a difference at this place."""
        path = self.question.path.partition("?")[0]
        return next(
            (c.fix for c in COMPLETIONS if c.allows(self.release, path, place, other)), None
        )


Rule = Callable[[Difference], bool]


@dataclass(frozen=True)
class Claim:
    """`fix` is a name. It counts where a server has it, and its name and version match `where`.

    It claims only requests that have one of `traits`, if any are given.
    """

    fix: str
    traits: tuple[str, ...]
    rule: Rule
    where: str = ""

    def covers(self, difference: Difference) -> bool:
        fits = not self.traits or difference.question.trait in self.traits
        return fits and bool(re.match(self.where, difference.release)) and self.rule(difference)


def now_served(d: Difference) -> bool:
    return d.patched.ok and not d.bare.ok


def now_a_clear_error(d: Difference) -> bool:
    """In place of a crash, of a stream that breaks off, or of a status that misleads."""
    broke_off = d.bare.status in (None, 200) and d.patched.status == 500
    return not d.bare.ok and (d.patched.status == 400 or broke_off)


def now_refused(d: Difference) -> bool:
    return d.patched.status == 400


def refuses_an_unseen_image(d: Difference) -> bool:
    """The bare server fails on it, or answers as if it were not there."""
    return now_refused(d) and "The request has an image" in d.patched.error


def refuses_best_of(d: Difference) -> bool:
    """The bare server ignores it, and gives a reply that is the best of one."""
    return now_refused(d) and d.question.body.get("best_of", 1) > 1 and "best_of" in d.patched.error


def both_served(d: Difference) -> bool:
    return d.bare.ok and d.patched.ok


def as_its_twin(d: Difference) -> bool:
    return any(map(d.equals, d.answers_to_the_twin()))


def as_a_cold_run(d: Difference) -> bool:
    return d.patched.ok and d.equals(d.cold())


def no_crash_when_cached(d: Difference) -> bool:
    return now_served(d) and as_a_cold_run(d)


def only_adds(places: str) -> Rule:
    def rule(d: Difference) -> bool:
        changed = [p for p in d.bare.differences(d.patched) if not d.completing(d.bare, p)]
        return both_served(d) and all(
            re.search(places, p) and p not in d.bare.values for p in changed
        )

    return rule


def after_the_error(words: str) -> Rule:
    return lambda d: now_served(d) and bool(re.search(words, d.bare.error))


def an_added_route(route: str) -> Rule:
    return lambda d: d.bare.status == 404 and d.question.path.startswith(route)


def must_call(d: Difference) -> bool:
    """The random models write other text under a grammar, and the token limit may cut it."""
    return d.patched.ok and d.question.body["tool_choice"] != "auto"


def a_cut_call_as_text(d: Difference) -> bool:
    def has(answer: Answer, places: str, values: str = "") -> bool:
        return any(
            re.search(places, p) and re.search(values, str(v)) for p, v in answer.values.items()
        )

    calls = "tool_call|tool_use|function_call"
    is_text = has(d.patched, r"\.(content|text)$", r"write\(") and not has(d.patched, calls)
    return both_served(d) and has(d.bare, calls) and is_text


def reads_more(d: Difference) -> bool:
    """A stream may not tell."""
    bare, patched = (each.values.get(".usage.prompt_tokens", [0]) for each in (d.bare, d.patched))
    return both_served(d) and (patched > bare or patched == bare == [0])


def only_trims(d: Difference) -> bool:
    texts = (
        (d.bare.values.get(p, []), d.patched.values.get(p, []))
        for p in d.bare.differences(d.patched)
    )
    return both_served(d) and all([str(v).strip() for v in bare] == ours for bare, ours in texts)


def each_choice_as_its_twin(d: Difference) -> bool:
    def choice(answer: Answer, index: int) -> Answer:
        mark = f".choices[{index}]"
        own = {p.removeprefix(mark): v for p, v in answer.values.items() if p.startswith(mark)}
        return Answer(answer.status, {p: v for p, v in own.items() if p != ".index"})

    choices = [choice(d.patched, index) for index in range(d.question.body["n"])]
    return d.patched.ok and any(
        twin.ok and not any(choice(twin, 0).differences(each) for each in choices)
        for twin in d.answers_to_the_twin()
    )


def each_text_as_alone(d: Difference) -> bool:
    """The bare server mixes up the vectors of several texts, or refuses the second."""
    texts = d.question.body.get("input")
    if not (d.patched.ok and "embedding" in d.question.path and isinstance(texts, list)):
        return False

    def vector(answer: Answer, index: int) -> Answer:
        return Answer(answer.status, {"": answer.values.get(f".data[{index}].embedding", [])})

    for index, text in enumerate(texts):
        body = {**d.question.body, "input": text}
        alone = d.ask_bare(replace(d.question, body=body, manner="plain"), False)
        expected = vector(alone, 0)
        if not expected.values[""] or expected.differences(vector(d.patched, index)):
            return False
    return True


def cut_at_a_stop(d: Difference) -> bool:
    def text(answer: Answer) -> str:
        return "".join(v[0] for p, v in answer.values.items() if p.endswith((".content", ".text")))

    stops, whole = d.question.body["stop"], text(d.bare)
    first = re.split("|".join([stops] if isinstance(stops, str) else stops), f" {whole.strip()}")[0]
    return both_served(d) and text(d.patched).strip() == first.strip() != whole.strip()


_SPELLINGS = ("either penalty", "newer limit", "nulls", "text in parts")
_UNUSUAL = ("loose value", "several prompts", "null content", "logprobs", "neutral")
_UNREADABLE = (
    *("wrong value", "ids", "image", "cut call", "text from a page", "no type", "as curl -d"),
)
_TOOLS = ("awkward tool", "tool that loses its grammar")

# The cheap rules come first: a cold run takes a new server.
CLAIMS = (
    Claim("choices", ("n",), each_choice_as_its_twin),
    Claim("request-checks", _UNUSUAL, now_served),
    Claim("request-checks", (*_UNUSUAL, *_UNREADABLE), now_a_clear_error),
    Claim("request-checks", ("wrong value",), now_refused),
    Claim("request-checks", ("loose value",), refuses_best_of, "mlx|llama-cpp"),
    Claim("request-checks", ("loose value",), only_adds(r"^\.end$"), "mlx-lm"),
    Claim("request-checks", (*_SPELLINGS, "no type", "as curl -d"), as_its_twin),
    Claim("cached-tokens", ("usage",), only_adds(r"^\.usage\."), "llama-cpp"),
    Claim("request-checks", ("stop",), as_its_twin, "llama-server"),
    Claim("stop-strings", ("stop",), cut_at_a_stop),
    Claim("grammar-guard", _TOOLS, after_the_error("schema|grammar|generate parser")),
    Claim("grammar-guard", ("schema",), after_the_error("response_format"), "llama-cpp"),
    Claim("grammar-guard", (*_TOOLS, "tool"), now_served, "llama-cpp"),
    Claim("grammar-guard", _TOOLS[1:], lambda d: d.patched.ok, _OLDER_BUILD),
    Claim("graceful-decode", (), after_the_error(f"parse input|{UNFINISHED}"), _OLDER_BUILD),
    Claim("messages-api", (), an_added_route("/v1/messages")),
    Claim("responses-api", (), an_added_route("/v1/responses")),
    Claim("billing-line", ("billing line",), as_its_twin),
    Claim("chat-history", ("cut call",), now_served),
    Claim("chat-history", ("image",), refuses_an_unseen_image, "llama-cpp|mlx-lm"),
    Claim("image-guard", ("image",), refuses_an_unseen_image),
    Claim("chat-history", ("earlier call", "cut call", "null content"), as_its_twin),
    Claim("chat-history", ("earlier call", "cut call", "null content"), reads_more, "mlx-vlm"),
    Claim("long-embeddings", (), each_text_as_alone, "llama-cpp"),
    Claim("prefix-cache", (), lambda d: both_served(d) and "/cache/" in d.question.path),
    Claim("tool-calls", (*_TOOLS, "tool"), a_cut_call_as_text),
    Claim("tool-calls", (*_TOOLS, "tool"), only_trims, "mlx-vlm"),
    Claim("constraints", (*_TOOLS, "tool"), must_call),
    Claim("constraints", ("schema", "JSON"), both_served, "mlx-lm"),
    Claim("constraints", ("schema",), after_the_error("Unimplemented keys|regex for"), "mlx-vlm"),
    # The gateway, which this fix brings, reads these forms of HTTP and passes on the usual one.
    Claim("supervision", ("absolute target", "gzipped", "in chunks"), as_its_twin),
    Claim("exact-cache-hit", (), no_crash_when_cached),
    Claim("checkpoint-rescue", (), no_crash_when_cached, _OLDER_BUILD),
    Claim("token-buffer-seed", ("penalty",), as_a_cold_run),
)
