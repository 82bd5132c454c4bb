"""Drafts from the prompt, on a model that is a list of tokens and has a clock of its own."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixserve_patches.llama_server.fixes.prompt_drafts.balance import Balance
from fixserve_patches.shared.drafts.drafter import Drafter, Passes
from fixserve_patches.shared.drafts.lookup import Lookup
from fixserve_patches.shared.drafts.policy import DraftPolicy
from fixserve_patches.shared.pacing import Pace


class Model(Passes):
    """Its logits are all the tokens that it has read. A pass takes `cost(rows)` seconds."""

    def __init__(self, prompt, cost, can_trim=True):
        self.cache = list(prompt)
        self.seconds = 0
        self.cost = cost
        self.can_trim = can_trim

    def run(self, tokens):
        self.latest = tokens
        self.seconds += self.cost(len(tokens))
        start = len(self.cache)
        self.cache += tokens
        return [tuple(self.cache[: start + row + 1][-40:]) for row in range(len(tokens))]

    def take_back(self, count):
        lost = [] if self.can_trim else self.latest[:-count]
        del self.cache[-count - len(lost) :]
        return lost


def write(prompt, reply, model, policy=None):
    """Give the model a reply token by token, and return its speed over that of plain steps."""
    drafter = Drafter(model, policy or DraftPolicy(), prompt, lambda: model.seconds)
    written = list(prompt)
    for token in reply:
        logits = drafter.step(lambda token=token: token) or model.run([token])[0]
        drafter.note_token(token)
        written.append(token)
        assert logits == tuple(written[-40:])
    drafter.settle()
    assert model.cache == written
    return len(reply) / model.seconds


def text(count, seed, kinds=5000):
    generator = random.Random(seed)
    return [generator.randrange(kinds) for _ in range(count)]


def as_on_a_gpu(rows):
    return 1 + 0.03 * (rows - 1)


def as_on_a_cpu(rows):
    return 1 + 0.25 * (rows - 1)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 199), st.integers(1, 40)), min_size=1), st.booleans())
def test_each_step_gets_its_own_logits_and_the_cache_ends_with_the_reply(quotes, can_trim):
    prompt = text(200, 0, kinds=20)
    reply = [token for start, count in quotes for token in prompt[start : start + count]]
    assert write(prompt, reply, Model(prompt, as_on_a_gpu, can_trim)) > 0


@pytest.mark.parametrize(("cost", "least"), [(as_on_a_gpu, 8), (as_on_a_cpu, 2.8)])
@pytest.mark.parametrize("can_trim", [True, False])
def test_a_copy_is_faster(cost, least, can_trim):
    prompt = text(1000, 1)
    assert write(prompt, prompt, Model(prompt, cost, can_trim)) > least


@pytest.mark.parametrize("kinds", [5000, 20, 4])
@pytest.mark.parametrize("can_trim", [True, False])
def test_new_text_is_hardly_slower_however_often_it_matches(kinds, can_trim):
    prompt = text(3000, 2, kinds)
    assert write(prompt, text(2000, 3, kinds), Model(prompt, as_on_a_cpu, can_trim)) > 0.98


@pytest.mark.parametrize("cost", [lambda rows: rows * 1.5, lambda rows: 40])
def test_drafts_that_lose_are_given_up(cost):
    prompt = text(5000, 4)
    model = Model(prompt, lambda rows: cost(rows) if rows > 1 else 1)
    assert write(prompt, prompt, model) > 0.97


def test_drafts_come_back_once_they_win_again():
    prompt = text(5000, 5)
    policy = DraftPolicy()
    write(prompt, prompt[:300], Model(prompt, lambda rows: 10 if rows > 1 else 1), policy)
    assert write(prompt, prompt, Model(prompt, as_on_a_gpu), policy) > 1.5


def test_the_longest_match_is_followed_and_then_the_latest():
    lookup = Lookup([1, 2, 3, 4, 5, 6, 70, 4, 5, 6, 80, 4, 5, 6, 90, 0, 1, 2, 3, 4, 5, 6])
    assert lookup.guess(2) == [70, 4]
    assert Lookup([4, 5, 6, 80, 4, 5, 6, 90, 0, 4, 5, 6]).guess(1) == [90]
    assert Lookup([9, 1, 2, 1, 2, 1]).guess(5) == [2, 1, 2, 1, 2]
    assert [Lookup(tokens).guess(1) for tokens in ([], [1], [1, 1], [1, 2, 3])] == [[]] * 4


def test_llama_server_is_restarted_only_for_a_loss_that_is_worth_it():
    balance = Balance(token_cost=0.25)
    balance.note_reply(drafted=4000, accepted=200, conversation=50_000)
    assert not balance.is_worth_a_restart
    balance.note_reply(drafted=0, accepted=0, conversation=1000)
    assert balance.is_worth_a_restart
    balance.note_reply(drafted=1000, accepted=900, conversation=1000)
    assert not balance.is_worth_a_restart


def test_a_step_follows_the_speed_of_the_model():
    pace = Pace(seconds=0.4, smallest=32)
    for tokens_a_second, expected in ((1000, 400), (200, 80), (10, 32)):
        for _ in range(3):
            pace.note(pace.step, pace.step / tokens_a_second)
        assert pace.step == pytest.approx(expected, abs=1)
