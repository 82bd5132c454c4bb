"""The rules of the claims. Each returns whether the patched server's answer is the right one."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from fixserve_compat.differential import constraints
from fixserve_compat.differential.answers import ALLOWED_ORIGIN, CONTENT_TYPE, Answer, agree
from fixserve_compat.differential.as_chat import as_chat
from fixserve_compat.differential.bodies import without
from fixserve_compat.differential.difference import Difference
from fixserve_compat.differential.meaning import Choice, Meaning
from fixserve_compat.differential.routes import CHAT, api_of, generates, is_translated, only_counts
from fixserve_compat.differential.wire import Question

Rule = Callable[[Difference], bool]

_SCHEMA_VIOLATION = "does not match its schema"


def all_of(*rules: Rule) -> Rule:
    """Return a rule that holds if each of `rules` does."""
    return lambda case: all(rule(case) for rule in rules)


# What the two servers did


def both_served(case: Difference) -> bool:
    return case.bare.ok and case.patched.ok


def only_patched_served(case: Difference) -> bool:
    return case.patched.ok and not case.bare.ok


def served_after_error(pattern: str) -> Rule:
    """Return a rule that holds if only the bare server failed, with words that match."""
    return lambda case: only_patched_served(case) and bool(re.search(pattern, case.bare.error))


# Errors


def _error_message(answer: Answer) -> str:
    """Return the message of an error in the shape of OpenAI or Anthropic, or else nothing."""
    try:
        return str(json.loads(answer.error)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return ""


def fails_clearly(case: Difference) -> bool:
    """Return whether a clear error replaces a crash, a broken stream or a misleading status."""
    if case.bare.ok or not _error_message(case.patched):
        return False
    bare_broke_off = case.bare.status in (None, 200)
    return case.patched.status == 400 or (bare_broke_off and case.patched.status == 500)


def refuses_the_changed_field(case: Difference) -> bool:
    """Return whether a 400 names a field that the request's trait has set."""
    is_named = any(name in case.patched.error for name in case.question.changed_fields)
    return case.patched.status == 400 and is_named


def refuses_an_unseen_image(case: Difference) -> bool:
    """Return whether an image is refused, which the bare server fails on or ignores."""
    return case.patched.status == 400 and "The request has an image" in case.patched.error


def finds_no_such_model(case: Difference) -> bool:
    """Return whether an unknown model gets a 404, where the bare server lists all that it has."""
    lists_all = "/models/" in case.question.path and case.bare.values.get(".object") == ["list"]
    return lists_all and case.patched.status == 404 and "model_not_found" in case.patched.error


def refuses_best_of(case: Difference) -> bool:
    """Return whether `best_of` is refused, which the bare server ignores."""
    return case.question.body.get("best_of", 1) > 1 and refuses_the_changed_field(case)


def refuses_missing_top_logprobs(case: Difference) -> bool:
    """Return whether `top_logprobs` is refused, of which the bare server gives none."""
    has_any = any(place.endswith(".top_logprobs.logprob") for place in case.bare.values)
    is_asked_for = bool(case.question.body.get("top_logprobs"))
    return is_asked_for and not has_any and refuses_the_changed_field(case)


# Replies that must equal another one of the bare server


def equals_an_equivalent(case: Difference) -> bool:
    """Return whether the answer is the bare server's to the same request in its own terms."""
    if case.bare.ok and not case.patched.ok:
        return False
    return any(case.patched_equals(answer) for answer in case.answers_to_equivalents())


def equals_a_cold_run(case: Difference) -> bool:
    """Return whether the answer is that of a bare server with an empty cache."""
    return case.patched.ok and case.patched_equals(case.cold_answer())


def says_the_same_as_without_the_trait(case: Difference) -> bool:
    """Return whether the reply is the bare server's to a body without the trait's fields."""
    body = without(case.question.body, *case.question.changed_fields)
    for cold in (False, True):
        right = case.ask_bare(body, cold=cold)
        if right.ok and right.meaning == case.patched.meaning:
            return True
    return False


def equals_a_reply_under_any_object(case: Difference) -> bool:
    """Return whether `json_object` gets the bare server's reply under the schema of any object."""
    wanted = {"type": "json_object", "schema": {"type": "object"}}
    right = case.ask_bare(case.question.body | {"response_format": wanted})
    if not right.ok:  # that server fails on an invalid byte
        return obeys_its_constraints(case)
    return case.patched_equals(right)


def each_choice_equals_a_single_one(case: Difference) -> bool:
    """Return whether there are `n` choices, and each is the bare server's reply with `n` of 1."""

    def values_of(answer: Answer, index: int) -> Answer:
        prefix = f".choices[{index}]"
        own = {
            place.removeprefix(prefix): value
            for place, value in answer.values.items()
            if place.startswith(prefix) and place != f"{prefix}.index"
        }
        return Answer(answer.status, own)

    count = case.question.body["n"]
    if not case.patched.ok or len(case.patched.meaning.choices) != count:
        return False
    choices = [values_of(case.patched, index) for index in range(count)]
    for single in case.answers_to_equivalents():
        says_the_same = case.patched.meaning.choices == single.meaning.choices * count
        fields_differ = any(values_of(single, 0).differences(each) for each in choices)
        if single.ok and says_the_same and not fields_differ:
            return True
    return False


def each_prompt_as_alone(case: Difference) -> bool:
    """Return whether each prompt of a list gets what the bare server gives it alone."""
    body = case.question.body
    alone = [case.ask_bare(body | {"prompt": prompt}) for prompt in body["prompt"]]
    right = [choice for answer in alone for choice in answer.meaning.choices]
    return all(answer.ok for answer in alone) and case.patched.meaning.choices == right


def each_embedding_as_alone(case: Difference) -> bool:
    """Return whether each text of a list gets the vector that the bare server gives it alone."""
    if not (case.patched.ok and "embedding" in case.question.path and case.question.body):
        return False
    texts = case.question.body.get("input")
    if not isinstance(texts, list):
        return False
    for index, text in enumerate(texts):
        alone = case.ask_bare(case.question.body | {"input": text})
        right = alone.values.get(".data[0].embedding", [])
        given = case.patched.values.get(f".data[{index}].embedding", [])
        if not right or not agree(right, given):
            return False
    return True


def counts_as_a_whole_reply(case: Difference) -> bool:
    """Return whether a stream's usage is that of the bare server's whole reply."""
    whole = case.ask_bare(without(case.question.body, "stream", "stream_options")).meaning
    streamed = case.patched.meaning
    return (
        streamed.prompt_tokens == whole.prompt_tokens
        and streamed.generated_tokens == whole.generated_tokens
    )


# Replies that differ from the bare server's in one stated way


def only_adds(pattern: str) -> Rule:
    """Return a rule that holds if the reply only has more, at places that match."""

    def rule(case: Difference) -> bool:
        return both_served(case) and all(
            re.search(pattern, place) and place not in case.bare.values
            for place in case.unexplained_places(case.bare)
        )

    return rule


def only_trims(case: Difference) -> bool:
    """Return whether the texts are the bare server's, without whitespace at their ends."""
    if not both_served(case):
        return False
    for place in case.bare.differences(case.patched):
        trimmed = [str(value).strip() for value in case.bare.values.get(place, [])]
        if trimmed != case.patched.values.get(place, []):
            return False
    return True


def is_cut_at_a_stop_string(case: Difference) -> bool:
    """Return whether the text is the bare server's, up to a stop string which that missed."""
    if not both_served(case):
        return False
    stops = case.question.body["stop"]
    pattern = stops if isinstance(stops, str) else "|".join(stops)
    whole = _only_choice(case.bare).text.strip()
    before_stop = re.split(pattern, f" {whole}")[0].strip()
    choice = _only_choice(case.patched)
    return (
        before_stop != whole and choice.text.strip() == before_stop and choice.stop_reason == "stop"
    )


def gives_a_cut_call_as_text(case: Difference) -> bool:
    """Return whether a cut call, which the bare server delivers as a call, comes as text."""
    if not both_served(case):
        return False
    bare = _only_choice(case.bare)
    patched = _only_choice(case.patched)
    if len(bare.calls) != 1 or patched.calls or patched.stop_reason != "length":
        return False
    (call,) = bare.calls
    is_cut = not isinstance(call.parsed(), dict)
    return is_cut and patched.text == f"{bare.text}{call.name}({call.arguments}"


def reports_its_own_cache(case: Difference) -> bool:
    """Return whether the route describes or resets the prompt cache, which the fix turns on."""
    return both_served(case) and case.question.path.endswith(("/cache/stats", "/cache/reset"))


def keeps_what_bare_wrote(case: Difference) -> bool:
    """Return whether the text holds what the bare server sent, or quoted in its error.

    Only ASCII words are compared, because that server fails on bytes that are not UTF-8.
    """
    if not generates(case.question.path):
        return True
    quoted = re.search(r"parse input at pos \d+: (.*)", _error_message(case.bare), re.DOTALL)
    sent = "".join(choice.text for choice in case.bare.meaning.choices)
    parts = []
    for choice in case.patched.meaning.choices:
        parts += [choice.reasoning, choice.text]
        parts += [call.name + call.arguments for call in choice.calls]
    delivered = _letters("".join(parts))
    return _letters(sent) in delivered and (not quoted or _letters(quoted[1]) in delivered)


def _letters(text: str) -> str:
    return re.sub(r"[^A-Za-z]", "", text)


def _only_choice(answer: Answer) -> Choice:
    choices = answer.meaning.choices
    return choices[0] if len(choices) == 1 else Choice()


# Tool calls and schemas


def forces_a_call(case: Difference) -> bool:
    return constraints.forces_a_call(case.chat)


def obeys_its_constraints(case: Difference) -> bool:
    """Return whether calls fit their tools, a forced call is made, and a text fits its schema."""
    if not case.patched.ok:
        return False
    if not generates(case.question.path):
        return True
    chat = case.chat
    choices = case.patched.meaning.choices
    if len(choices) != chat.get("n", 1):
        return False
    return all(_obeys(case, choice) for choice in choices)


def _obeys(case: Difference, choice: Choice) -> bool:
    chat = case.chat
    if not choice.stop_reason or not constraints.calls_fit(chat, choice, case.servers.release):
        return False
    if (
        chat.get("response_format", {}).get("type") == "json_schema"
        or case.question.trait == "JSON"
    ):
        return constraints.text_fits(chat, choice)
    if not constraints.forces_a_call(chat) or choice.calls:
        return True
    return constraints.is_cut_call(chat, choice) or _talked_until_the_limit(case, choice)


def _talked_until_the_limit(case: Difference, choice: Choice) -> bool:
    """Return whether llama-server's model talked until the limit, and the bare one made no call.

    That server's grammar lets a model talk first. If a second try meets the limit too, the client
    gets the first reply.
    """
    is_llama_server = case.servers.release.startswith("llama-server")
    bare_called = bool(_only_choice(case.bare).calls)
    return is_llama_server and choice.stop_reason == "length" and not bare_called


def refuses_a_reply_that_breaks_its_schema(case: Difference) -> bool:
    """Return whether a reply is refused for a schema beyond the grammar, which no text fitted."""
    if _SCHEMA_VIOLATION not in case.patched.error:
        return False
    texts = [_only_choice(answer).text for answer in (case.bare, case.patched)]
    fitting = [text for text in texts if constraints.fits_whole_schema(case.chat, text)]
    return constraints.may_break_its_schema(case.chat, case.servers.release) and not fitting


def keeps_a_right_call(case: Difference) -> bool:
    """Return whether the patched server makes the bare server's call, if that one fits."""
    bare = _only_choice(case.bare)
    fits = constraints.calls_fit(case.chat, bare, case.servers.release)
    if not (case.bare.ok and bare.calls and fits):
        return True
    return _only_choice(case.patched).calls == bare.calls


# Messages and Responses


def answers_as_a_chat(api: str) -> Rule:
    """Return the rule of a translated route: it answers as the same chat completion does.

    That is the bare server's answer to the chat, or else the patched server's, if a claim covers
    the difference between those two. It is never a server error.
    """

    def rule(case: Difference) -> bool:
        route = case.question.path
        status = case.patched.status
        if api_of(route) != api or not is_translated(route):
            return False
        if status is None or status >= 500 or (case.bare.ok and not case.patched.ok):
            return False
        chats = _as_chat_questions(case.question, case.servers.release)
        return any(_answers_as(case, chat) for chat in chats)

    return rule


def finds_no_stored_response(case: Difference) -> bool:
    """Return whether an unknown id gets a 404 in OpenAI's shape, where the bare server fails."""
    names_an_id = re.search(r"/responses/(?!compact$|input_tokens$)", case.question.path)
    is_not_found = case.patched.status == 404 and "response_id" in _error_message(case.patched)
    return bool(names_an_id) and not case.bare.ok and is_not_found


def _answers_as(case: Difference, question: Question) -> bool:
    chat = case.servers.compare(question)
    for side, answer in (("bare", chat.bare), ("patched", chat.patched)):
        case.notes.append(f"{side} chat: {answer.describe([])} {answer.meaning}"[:400])
    if _means_the_same(case, chat.bare):
        return True
    return _means_the_same(case, chat.patched) and case.servers.claimant(chat) is not None


def _as_chat_questions(question: Question, release: str) -> Iterator[Question]:
    """Yield the same request as a chat completion: whole, and then streamed if it streams.

    Only a whole reply has a usage on every server, but mlx-vlm trims its text and not a stream's.
    """
    # Clients of Messages use both of these, and a bare server's chat route may take neither.
    manner = "plain" if question.manner in ("Anthropic's key", "query") else question.manner
    on_chat_route = replace(question, path=CHAT, manner=manner, equivalents=())
    if question.body is None:
        yield on_chat_route
        return
    body = question.equivalents[0] if question.equivalents else question.body
    chat = as_chat(question.path, body, release)
    if only_counts(question.path):
        chat["max_tokens"] = 1
    yield replace(on_chat_route, body=without(chat, "stream"))
    if chat.get("stream"):
        yield replace(on_chat_route, body=chat | {"stream_options": {"include_usage": True}})


def _means_the_same(case: Difference, chat: Answer) -> bool:
    patched = case.patched
    if patched.status == 200 and chat.status == 422:
        # A stream has begun by the time that its text can be checked.
        return _SCHEMA_VIOLATION in patched.error
    if patched.status != chat.status or patched.ok != chat.ok:
        return False
    if not patched.ok:
        return True
    if patched.values[ALLOWED_ORIGIN] != chat.values[ALLOWED_ORIGIN]:
        return False
    if case.question.body is None:
        return True
    is_stream = patched.values[CONTENT_TYPE] == ["text/event-stream"]
    if is_stream != case.question.body.get("stream", False):
        return False
    if only_counts(case.question.path):
        return patched.meaning == Meaning(prompt_tokens=chat.meaning.prompt_tokens)
    return patched.meaning == chat.meaning
