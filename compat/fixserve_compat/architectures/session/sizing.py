"""Sizes a session to the model's speed and context, so that it takes minutes on any machine."""

from dataclasses import dataclass

from fixserve_compat.architectures.session.results import Turn, generation_speed
from fixserve_compat.architectures.session.timing import Timer
from fixserve_compat.workloads.requests import words

# What makes a model write on until it is stopped.
TASK = "Count from 1 to 200, in words."
_SECONDS_FOR_THE_SYSTEM_PROMPT = 15
_SECONDS_FOR_A_REPLY = 4
_SHORTEST_SYSTEM_PROMPT = 320
_LONGEST_SYSTEM_PROMPT = 4096
_SHORTEST_REPLY = 8
_LONGEST_REPLY = 64
_FILES_IN_A_SYSTEM_PROMPT = 8
# The longest chat has this many messages from the user, and as many replies.
_TURNS = 4
_FEW_WORDS = 12
_TRIAL_TOKENS = 128
_LEAST_TIMEOUT_SECONDS = 120
# The timeout is longer by this many times the slowest turn's expected time.
_TIMEOUT_FACTOR = 10


@dataclass(frozen=True)
class Sizes:
    """The words of the system prompt and of a file, and the longest wait for a token."""

    system_words: int
    file_words: int
    reply_tokens: int
    timeout_seconds: float


def warm_up(timer: Timer, word_count: int = 0) -> Turn:
    """Send a short chat. A first one also waits for the weights, and compiles kernels."""
    messages = [{"role": "user", "content": f"{words(word_count, word_count)} {TASK}"}]
    turn, _ = timer.ask("warm-up", messages, _SHORTEST_REPLY)
    if turn.error:
        raise RuntimeError(f"a plain request failed: {turn.error}")
    return turn


def sizes_for(timer: Timer, context: int) -> Sizes:
    """Find the sizes from three short requests."""
    empty = warm_up(timer).prompt_tokens
    few = warm_up(timer, _FEW_WORDS).prompt_tokens
    if empty is None or few is None:
        raise RuntimeError("the server does not tell how many tokens a prompt has")
    tokens_per_word = max((few - empty) / _FEW_WORDS, 1)
    reply = min(_LONGEST_REPLY, context // 32)
    # Each turn has a task, a template's tokens and a reply. Half a system prompt is for the files.
    most = (0.9 * context - _TURNS * (empty + reply)) / 1.5
    if most < _FILES_IN_A_SYSTEM_PROMPT * tokens_per_word:
        raise RuntimeError(f"the model's context of {context} tokens is too short for a session")
    trial = warm_up(timer, int(min(_TRIAL_TOKENS, most) / tokens_per_word))
    reading = trial.prompt_speed or 1
    writing = generation_speed([trial]) or reading
    system = max(reading * _SECONDS_FOR_THE_SYSTEM_PROMPT, _SHORTEST_SYSTEM_PROMPT)
    system = min(system, _LONGEST_SYSTEM_PROMPT, most)
    reply = min(max(int(writing * _SECONDS_FOR_A_REPLY), _SHORTEST_REPLY), reply)
    slowest_turn = 1.5 * system / reading + reply / writing
    timeout = _LEAST_TIMEOUT_SECONDS + _TIMEOUT_FACTOR * slowest_turn
    system_words = int(system / tokens_per_word)
    return Sizes(system_words, system_words // _FILES_IN_A_SYSTEM_PROMPT, reply, timeout)
