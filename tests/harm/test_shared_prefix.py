"""On a real llama-server, chats that start together compute no token twice."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fixserve_compat.llama_server.serving import GREEDY_WORDS, computed_so_far, serve
from fixserve_compat.workloads.requests import require, words

pytestmark = pytest.mark.full

SYSTEM_WORDS = 4000
OWN_WORDS = 40
_DELAY_THE_FIRST_CHAT = """
import asyncio
from fixserve.gateway.sending import Sending

relay = Sending.relay
delays = [0.15]

async def delayed(self, request, call_next):
    if request.is_chat and delays:
        await asyncio.sleep(delays.pop())
    async for chunk in relay(self, request, call_next):
        yield chunk

Sending.relay = delayed
"""


@pytest.mark.parametrize("stream", [False, True])
def test_the_first_chat_keeps_what_was_read_for_it_despite_an_injected_delay(labs, stream):
    """The delay is long enough for the other chats to finish in the first one's slot."""
    lab = labs("llama-server", "1!1.0.0")
    (lab.directory / "sitecustomize.py").write_text(_DELAY_THE_FIRST_CHAT)
    variables = {"PYTHONPATH": str(lab.directory)}
    with serve(lab, "--metrics", context=16384, variables=variables) as server:

        def ask(seed):
            system = {"role": "system", "content": words(SYSTEM_WORDS)}
            chat = [system, {"role": "user", "content": words(OWN_WORDS, seed)}]
            return require(server.chat(chat, max_tokens=4, stream=stream, **GREEDY_WORDS))

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(ask, (1, 2, 3)))
        # Each message is read once, with a few tokens of the template.
        assert computed_so_far(server) < SYSTEM_WORDS + 4.4 * OWN_WORDS
