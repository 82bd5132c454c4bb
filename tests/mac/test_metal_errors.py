"""A SIMULATION: Metal's real error texts, injected into the real servers on a CPU.

Each reply is held against the one of a bare server that has no failure.
"""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from gpu_faults import injecting
from support import MLX_LM_RELEASES, eventually
from tiers import full, slow

from fixserve_compat.mlx_lm.inside import metal
from fixserve_compat.mlx_lm.inside.metal import Plan
from fixserve_compat.mlx_vlm.architectures import tiny_family
from fixserve_compat.storage import serving
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import require, same_answer, words

NO_FAILURE = Plan("", times=0)
# A turn also reads the template's own tokens, and some caches end a little before the last.
SLACK = 40
PATHS = {"batch": {}, "single": {"seed": 1}}


def chat(*lengths, topic=0):
    """A conversation whose user says so many words in each turn."""
    messages = []
    for turn, length in enumerate(lengths):
        messages.append({"role": "user", "content": f"{topic} {words(length, turn + topic)}"})
        messages.append({"role": "assistant", "content": "Yes."})
    return messages[:-1]


@dataclass
class Outcome:
    reply: object
    steps: list

    @property
    def failures(self):
        return [step.tokens for step in self.steps if step.has_failed]

    @property
    def computed(self):
        return sum(step.tokens for step in self.steps if not step.has_failed)

    @property
    def largest(self):
        return max(step.tokens for step in self.steps if not step.has_failed)


@dataclass
class Mac:
    served: serving.Served
    fields: dict

    def ask(self, plan, messages):
        plan.write(self.served.lab.directory)
        reply = self.served.ask(messages, **self.fields)
        return Outcome(reply, metal.steps_in(self.served.lab.directory))


@contextmanager
def mac(lab, kind="dense", *flags, path="batch", variables=None, **options):
    options = options or {"prepare": (metal.inject,)}
    model = serving.model_of(lab, kind)
    with serving.serve(lab, model, *flags, variables=variables, **options) as served:
        yield Mac(served, PATHS[path])


def assert_right(lab, kind, outcomes):
    """`outcomes` are pairs of a chat and what came of it."""
    right = serving.cold_replies(lab, serving.model_of(lab, kind), [pair[0] for pair in outcomes])
    for (_, outcome), reference in zip(outcomes, right, strict=True):
        assert (check := same_answer("", outcome.reply, reference)).holds, check.observed


@pytest.mark.parametrize(("server", "kind"), [("mlx-lm", "dense"), ("mlx-vlm", "gemma")])
def test_the_bare_server_fails_the_request(testbed, server, kind):
    with testbed(None, server).unpatched() as lab, mac(lab, kind) as bare:
        outcome = bare.ask(Plan(metal.WATCHDOG, largest=256), chat(300))
    assert (outcome.reply.ok, len(outcome.failures)) == (False, 1)


@pytest.mark.parametrize(
    ("server", "version", "kind", "path"),
    [
        ("mlx-lm", None, "dense", "single"),
        ("mlx-lm", None, "hybrid", "batch"),
        ("mlx-vlm", None, "gemma", "batch"),
        slow("mlx-lm", None, "sliding", "batch"),
        slow("mlx-lm", MLX_LM_RELEASES[0], "dense", "batch"),
        slow("mlx-lm", None, "dense", "batch"),
        *(slow("mlx-lm", None, kind, "single") for kind in ("sliding", "hybrid")),
        slow("mlx-lm", MLX_LM_RELEASES[0], "hybrid", "batch"),
        *(slow("mlx-lm", version, "dense", "batch") for version in ("0.31.1", "0.31.3")),
        *(slow("mlx-vlm", None, kind, "batch") for kind in ("dense", "hybrid")),
        slow("mlx-vlm", "0.6.17", "gemma", "batch"),
    ],
)
def test_a_prefill_goes_on_from_its_last_good_step(testbed, server, version, kind, path):
    watchdog = Plan(metal.WATCHDOG, largest=256, beyond=400)
    chats = [chat(600), chat(600, 270), chat(270, topic=1)]
    flags = ("--prefill-step-size", 288) if version != "0.30.7" else ()
    with testbed(version, server).patched() as lab:
        with mac(lab, kind, *flags, path=path) as fixed:
            fixed.ask(NO_FAILURE, chat(1, topic=2))  # the first request also tests the model
            first, following, short = (fixed.ask(watchdog, messages) for messages in chats)
        assert_right(lab, kind, [*zip(chats, (first, following, short), strict=True)])
    assert len(first.failures) == 1
    assert first.computed <= first.reply.usage["total_tokens"] + 1
    assert (following.failures, following.largest) == ([], 256)
    assert following.computed < 270 + 2 * SLACK
    assert short.largest > 256


@pytest.mark.parametrize(("server", "kind"), [("mlx-lm", "dense"), slow("mlx-vlm", "gemma")])
def test_each_error_gets_its_cure_and_no_cache_is_discarded(testbed, server, kind):
    of_the_device = [metal.WATCHDOG, metal.TIMEOUT, metal.HANG, metal.VICTIM, metal.NO_MEMORY]
    of_the_device += [metal.TOO_LARGE, metal.NO_BUFFER, metal.RESOURCE_LIMIT]
    lengths = [300]
    with testbed(None, server).patched() as lab:
        with mac(lab, kind) as fixed:
            fixed.ask(NO_FAILURE, chat(*lengths))
            files = eventually(lambda: finished_files(lab))
            for error in of_the_device:
                lengths.append(2)
                messages = chat(*lengths)
                in_prompt = fixed.ask(Plan(error, times=1), messages)
                third_token = in_prompt.reply.usage["prompt_tokens"] + 3
                in_reply = fixed.ask(Plan(error, beyond=third_token, times=2), messages)
                assert same_answer("", in_reply.reply, in_prompt.reply).holds, error
                assert (len(in_prompt.failures), in_reply.failures) == (1, [1, 1]), error
                assert max(in_prompt.computed, in_reply.computed) < 3 * SLACK, error
            for error, code in [
                (metal.WATCHDOG, "generation_failed"),
                (metal.VICTIM, "generation_failed"),
                (metal.PAGE_FAULT, "generation_failed"),
                (metal.IGNORED, "generation_failed"),
                (metal.NO_MEMORY, "out_of_memory"),
            ]:
                outcome = fixed.ask(Plan(error, largest=1), chat(300, 100))
                assert (outcome.reply.status, outcome.reply.error["code"]) == (500, code)
                assert len(outcome.failures) <= 5
            assert all(file.stat().st_ino == inode for file, inode in files.items())
            after = fixed.ask(NO_FAILURE, chat(300, 100))
            assert (after.largest > 64, after.computed < 100 + 2 * SLACK) == (True, True)
        assert_right(lab, kind, [(messages, in_reply), (chat(300, 100), after)])


@pytest.mark.parametrize(
    ("version", "kind", "path"),
    [
        (None, "dense", "single"),
        slow(None, "hybrid", "single"),
        slow(None, "sliding", "batch"),
        *(slow(version, "dense", "batch") for version in ("0.30.7", "0.31.1")),
    ],
)
def test_a_failure_in_a_reply_keeps_the_prompt_if_it_is_unharmed(testbed, version, kind, path):
    chats = [chat(150, topic=topic) for topic in (1, 2)]
    with testbed(version).patched() as lab:
        with mac(lab, kind, path=path) as fixed:
            third_token = fixed.ask(NO_FAILURE, chat(150)).reply.usage["prompt_tokens"] + 3
            unharmed, spoilt = (
                fixed.ask(Plan(metal.NO_MEMORY, 0, third_token, times=1, spoils=spoils), messages)
                for messages, spoils in zip(chats, (False, True), strict=True)
            )
        assert_right(lab, kind, [*zip(chats, (unharmed, spoilt), strict=True)])
    assert unharmed.failures == spoilt.failures == [1]
    assert unharmed.computed < third_token + SLACK


@pytest.mark.slow
def test_mlx_vlm_without_a_batch_goes_on_in_a_prefill_and_in_a_reply(testbed):
    # The model has a token for each character.
    long = [{"role": "user", "content": words(300)[:700]}]
    short = [{"role": "user", "content": words(300)[:300]}]
    watchdog = Plan(metal.WATCHDOG, largest=256, beyond=500)

    @contextmanager
    def qwen(lab):
        model = tiny_family(lab, "qwen2_5_vl")
        options = {"prepare": (metal.inject,)}
        with serving.serve(lab, model, "--prefill-step-size", 400, **options) as served:
            yield Mac(served, {"logit_bias": None})  # its vocabulary lacks the usual words

    with testbed("0.4.3", "mlx-vlm").unpatched() as lab, qwen(lab) as bare:
        right = [require(bare.ask(NO_FAILURE, messages).reply) for messages in (long, short)]
        assert not bare.ask(watchdog, long).reply.ok
    with testbed("0.4.3", "mlx-vlm").patched() as lab, qwen(lab) as fixed:
        in_steps = fixed.ask(watchdog, long)
        in_one_pass = fixed.ask(Plan(metal.NO_MEMORY, largest=256), short)
        fourth_token = right[1].usage["total_tokens"] - 4
        in_reply = fixed.ask(Plan(metal.WATCHDOG, beyond=fourth_token, times=1), short)
        refused = fixed.ask(Plan(metal.NO_MEMORY, largest=1), short)
    for outcome, reference in [(in_steps, right[0]), (in_one_pass, right[1]), (in_reply, right[1])]:
        assert (check := same_answer("", outcome.reply, reference)).holds, check.observed
    assert [len(each.failures) for each in (in_steps, in_one_pass, in_reply)] == [1, 1, 1]
    assert in_steps.computed <= right[0].usage["total_tokens"] + 1
    assert refused.reply.status == 500


@pytest.mark.slow
def test_mlx_vlm_without_a_batch_tries_twice_what_it_cannot_cut(testbed):
    with testbed("0.4.3", "mlx-vlm").patched() as lab, mac(lab, "gemma") as fixed:
        outcome = fixed.ask(Plan(metal.WATCHDOG, largest=32), chat(50))
    assert (outcome.reply.status, len(outcome.failures), outcome.computed) == (500, 2, 0)


def finished_files(lab):
    files = [*serving.folder_of(lab).glob("*")]
    is_writing = any("unfinished" in file.name for file in files)
    return {} if is_writing else {file: file.stat().st_ino for file in files}


@pytest.mark.parametrize(
    ("server", "version", "kind"),
    [
        ("mlx-lm", None, "hybrid"),
        slow("mlx-vlm", None, "gemma"),
        *(slow("mlx-lm", version, "dense") for version in (None, "0.30.7", "0.31.1")),
        slow("mlx-vlm", None, "dense"),
        slow("mlx-vlm", "0.6.17", "gemma"),
    ],
)
def test_other_conversations_leave_memory_first(testbed, server, version, kind):
    variables = {"FIXSERVE_DISK_CACHE_BYTES": "0", "APC_EXACT_CACHE_ENTRIES": "8"}
    with testbed(version, server).patched() as lab, mac(lab, kind, variables=variables) as fixed:
        for topic in (1, 2):
            fixed.ask(NO_FAILURE, chat(200, topic=topic))
        outcome = fixed.ask(Plan(metal.NO_MEMORY, largest=64), chat(200, 150, topic=1))
        own, other = (fixed.ask(NO_FAILURE, chat(200, 9, topic=topic)) for topic in (1, 2))
    assert outcome.reply.ok
    assert outcome.computed < 150 + 2 * SLACK
    assert own.computed < 2 * SLACK < 200 < other.computed


def test_corrupt_output_discards_the_conversations_files(testbed):
    with testbed().patched() as lab:
        with mac(lab) as fixed:
            fixed.ask(NO_FAILURE, chat(300))
            eventually(lambda: finished_files(lab))
            outcome = fixed.ask(Plan("", times=1), chat(300, 20))
            assert finished_files(lab) == {}
        assert_right(lab, "dense", [(chat(300, 20), outcome)])
    assert outcome.computed > 300


@pytest.mark.parametrize(("server", "kind"), [full("mlx-lm", "dense"), slow("mlx-vlm", "gemma")])
def test_the_gateway_neither_restarts_nor_blames(testbed, server, kind):
    with testbed(None, server).patched() as lab:
        variables = injecting(lab, metal.__file__)
        with mac(lab, kind, variables=variables, gateway=True) as fixed:
            cured = fixed.ask(Plan(metal.WATCHDOG, largest=256), chat(400))
            refused = fixed.ask(Plan(metal.WATCHDOG, largest=16), chat(400, 100))
            again = fixed.ask(Plan(metal.NO_MEMORY, times=2), chat(400, 100))
            assert restarts(fixed.served.server) == 0
    assert (cured.reply.ok, len(cured.failures)) == (True, 1)
    assert (refused.reply.status, again.reply.ok) == (500, True)
