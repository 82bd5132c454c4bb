"""Learns from a model's template how the model marks its reasoning and its tool calls."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fixserve import CallFormat, record
from fixserve.host.activation import call_formats
from fixserve.protocol.events import ToolCall
from fixserve_patches.shared.history.template import Findings, Render, Template
from fixserve_patches.shared.tool_calls import channels, learning
from fixserve_patches.shared.tool_calls.bodies import TAGS_OF_FAMILIES
from fixserve_patches.shared.tool_calls.cursor import Cursor, NoCallError, ParsedCall
from fixserve_patches.shared.tool_calls.escaping import PROBE, Escaping
from fixserve_patches.shared.tool_calls.forms import TAG
from fixserve_patches.shared.tool_calls.frames import Parser
from fixserve_patches.shared.tool_calls.learning import ARGUMENTS, SAMPLE_CALLS, SAMPLE_NAME
from fixserve_patches.shared.tool_calls.objects import GEMMA_CALL
from fixserve_patches.shared.tool_calls.options import ToolOptions
from fixserve_patches.shared.tool_calls.pythonic import Pythonic
from fixserve_patches.shared.tool_calls.reader import MarkupReader, Piece, Reader, Wrapper
from fixserve_patches.shared.tool_calls.samples import Samples
from fixserve_patches.shared.tool_calls.syntax import Framed, Syntax
from fixserve_patches.shared.tool_calls.turns import Turn, learn_turn, thinking_opened_by
from fixserve_patches.shared.tool_calls.writing import writer_shown_by

SECOND_CALL = "left out a call after the first, as the request asks for one"
_WITH_MARKUP = [ParsedCall(SAMPLE_NAME, {"first_key": PROBE}, SAMPLE_CALLS[0].id)]


@dataclass(frozen=True)
class Markup:
    """Says how one model marks reasoning and tool calls.

    `thinking` are the tags that open and close reasoning, and `wrappers` those that only frame an
    answer. Its calls are of a known `family`, or else may have a `syntax` that was learnt.
    `sample` is one of them. `tags` are all those that the reader has to see. If the template writes
    a space between a prompt and its reply, `before_a_space` is the end of that prompt.
    """

    thinking: tuple[str, str] | None = None
    family: str | None = None
    syntax: Syntax | None = None
    tags: tuple[str, ...] = ()
    wrappers: tuple[str, ...] = ()
    sample: str = ""
    before_a_space: str = ""

    @property
    def has_channels(self) -> bool:
        return self.family == "channels"

    @property
    def reasons(self) -> bool:
        return self.has_channels or self.thinking is not None

    @property
    def calls(self) -> bool:
        return bool(self.family or self.syntax)

    @property
    def frames_answers(self) -> bool:
        """Return whether even a reply with no reasoning and no call has marks."""
        return self.has_channels or bool(self.wrappers)

    @property
    def openings_of_calls(self) -> list[str]:
        """The marks of the learnt syntax that begin a call and nothing else."""
        openings = self.syntax.openings if self.syntax else ()
        return [each for each in openings if not any(each in mark for mark in self.wrappers)]

    @property
    def inner_call(self) -> re.Pattern[str] | None:
        """The pattern of a call's start within a value, if this family escapes nothing there."""
        if self.family == "gemma":
            return GEMMA_CALL
        learnt = self.syntax.tags if isinstance(self.syntax, Framed) else None
        tags = TAGS_OF_FAMILIES.get(self.family or "", learnt)
        return tags.inner_call if tags else None

    def thinking_after(self, prompt_end: str) -> tuple[str, str] | None:
        """Return the tags of reasoning in the reply to a prompt with this ending."""
        return self.thinking and (thinking_opened_by(prompt_end) or self.thinking)

    def is_reasoning_after(self, prompt_end: str) -> bool:
        """Return whether a prompt with this ending has already opened the reasoning."""
        thinking = self.thinking_after(prompt_end)
        return thinking is not None and prompt_end.rstrip().endswith(thinking[0])

    def parser(self, tool_options: ToolOptions, own: CallFormat | None = None) -> Parser | None:
        """Return the parser of one reply's calls, or None if it can have none."""
        if not (tool_options.tools or (own and not tool_options.forbids)):
            return None
        return Parser(tool_options.tools, self.family, own, self.syntax, call_formats())

    def reader(
        self,
        fix_id: str,
        prompt_end: str,
        tool_options: ToolOptions,
        own: CallFormat | None = None,
        *,
        streams: bool = False,
    ) -> Reader:
        """Return a reader for one reply. `own` is the server's own parser of tool calls.

        If it `streams`, a long call comes in pieces.
        """
        reader: Reader
        if self.has_channels:
            reader = channels.ChannelReader(tool_options.tools, streams=streams)
        else:
            opening = self.syntax.openings[0] if self.syntax else ""
            thinking = self.thinking_after(prompt_end)
            # A model may close another kind of thought with its usual tag.
            usual = self.thinking[1:] if self.thinking and thinking != self.thinking else ()
            reader = MarkupReader(
                self.parser(tool_options, own),
                thinking,
                wrappers=(*self.wrappers, *usual),
                begun=opening if prompt_end.endswith(opening) else "",
                is_reasoning=self.is_reasoning_after(prompt_end),
                streams=streams,
                repaired=partial(record, fix_id, "repaired"),
            )
        if self.before_a_space and prompt_end.endswith(self.before_a_space):
            reader = AfterASpace(reader)
        return OneCall(reader, fix_id) if tool_options.single else reader


@dataclass
class AfterASpace:
    """Takes a reply's first space for markup, since the template will write it again."""

    reader: Reader
    has_begun: bool = False

    def feed(self, text: str) -> Iterator[Piece]:
        is_first = bool(text) and not self.has_begun
        self.has_begun = self.has_begun or is_first
        if is_first and text.startswith(" "):
            yield Wrapper(" ")
            text = text.removeprefix(" ")
        yield from self.reader.feed(text)

    def finish(self, *, is_cut: bool) -> Iterable[Piece]:
        return self.reader.finish(is_cut=is_cut)


@dataclass
class OneCall:
    """Passes on what a reader finds, but no tool call after the first."""

    reader: Reader
    fix_id: str
    calls: int = 0

    def feed(self, text: str) -> Iterator[Piece]:
        return filter(self._keeps, self.reader.feed(text))

    def finish(self, *, is_cut: bool) -> Iterator[Piece]:
        return filter(self._keeps, self.reader.finish(is_cut=is_cut))

    def _keeps(self, piece: Piece) -> bool:
        if not isinstance(piece, ToolCall):
            return True
        if piece.name:
            self.calls += 1
            if self.calls > 1:
                record(self.fix_id, "repaired", SECOND_CALL)
        return self.calls == 1


def learn_markup(render: Render, source: str) -> Markup:
    """Return the markup of the template with this `source`, by rendering sample replies.

    A syntax counts only if it reads back what the template has written.
    """
    if all(tag in source for tag in channels.SIGNS):
        return Markup(family="channels", tags=channels.TAGS)
    samples = Samples(Template(render, Findings(), has_tools=True))
    turn = learn_turn(samples, source)
    one, two = _sample_texts(samples, turn, SAMPLE_CALLS)
    has_named_ids = bool(one) and SAMPLE_NAME not in one
    if has_named_ids:
        one, two = _sample_texts(samples, turn, learning.CALLS_WITH_NAMED_IDS)
    if not one and (write := writer_shown_by(samples.whole_prompt) or writer_shown_by(source)):
        one = write(SAMPLE_CALLS[:1])
        two = write(SAMPLE_CALLS)
    family = _family_of(one)
    syntaxes = () if family else _syntaxes(samples, one, two, keeps_ids=has_named_ids)
    syntax = next((each for each in syntaxes if _reads_back(each, one)), None)
    sample = one if family or syntax else ""
    marks = [*(turn.thinking or ()), *(syntax.openings if syntax else ())]
    tags = TAG.findall(" ".join([sample, two if sample else "", *marks, *turn.wrappers]))
    all_tags = tuple(dict.fromkeys([*marks, *tags]))
    before_a_space = samples.prompt if samples.answer.startswith(f"{samples.prompt} ") else ""
    return Markup(turn.thinking, family, syntax, all_tags, turn.wrappers, sample, before_a_space)


def written_calls(samples: Samples, turn: Turn, calls: Sequence[ParsedCall]) -> str:
    """Return calls as the template writes them, without the empty parts of a reply before them."""
    text = samples.written(calls)
    name = text.find(calls[0].name)
    if turn.thinking and (closing := text.rfind(turn.thinking[1], 0, max(name, 0))) >= 0:
        text = text[closing + len(turn.thinking[1]) :]
    text = text.strip()
    while mark := next((each for each in turn.wrappers if text.startswith(each)), ""):
        rest = text.removeprefix(mark).lstrip()
        if rest.startswith(calls[0].name):
            break
        text = rest
    return text


def _sample_texts(samples: Samples, turn: Turn, calls: Sequence[ParsedCall]) -> tuple[str, str]:
    """Return how the template writes one sample call and two, each empty if it does not."""
    one, two = (written_calls(samples, turn, calls[:count]) for count in (1, 2))
    value = str(ARGUMENTS["first_key"])
    return one if value in one else "", two if value in two else ""


def _family_of(written: str) -> str | None:
    """Return the known family whose reader gets the sample call out of this text, if any."""
    cursor = Cursor(written, 0, len(written), is_whole=True)
    try:
        found = Parser({SAMPLE_NAME: {}}).read(cursor, may_be_bare=True)
    except NoCallError:
        return None
    is_listed = found.family != "list" or written.startswith("[TOOL_CALLS]")
    is_read = _is_the_sample(found.calls) and cursor.is_at_the_end()
    return found.family if is_read and is_listed else None


def _syntaxes(samples: Samples, one: str, two: str, *, keeps_ids: bool) -> Iterator[Syntax]:
    yield Pythonic()
    if one:
        escaping = Escaping.shown_by(samples.written(_WITH_MARKUP))
        for syntax in learning.candidates(one, two, escaping):
            yield replace(syntax, keeps_ids=keeps_ids)


def _reads_back(syntax: Syntax, written: str) -> bool:
    cursor = Cursor(written, 0, len(written), is_whole=True)
    try:
        found = syntax.read(cursor, {SAMPLE_NAME: {}}, None)
    except NoCallError:
        return False
    return bool(syntax.openings) and _is_the_sample(found.calls)


def _is_the_sample(calls: Sequence[ParsedCall]) -> bool:
    return [(call.name, call.arguments) for call in calls] == [(SAMPLE_NAME, ARGUMENTS)]
