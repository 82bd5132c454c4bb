"""mlx-vlm's WebSocket says the same through the gateway as without it."""

import asyncio
import os
import signal

import aiohttp

from fixserve_compat.soak.subjects import SUBJECTS
from fixserve_compat.workloads.killing import server_pid


async def converse(server):
    """It takes one session at a time, and closes a second with "try again later"."""
    url = f"{server.url}/v1/realtime"
    async with aiohttp.ClientSession() as session, session.ws_connect(url) as first:
        heard = [(await first.receive_json())["type"]]
        await first.send_json({"type": "session.ping"})
        heard.append((await first.receive_json())["type"])
        async with session.ws_connect(url) as second:
            heard += [message.json()["error"]["code"] async for message in second]
        os.kill(server_pid(server), signal.SIGKILL)
        await first.receive()
        return [*heard, second.close_code, first.close_code == aiohttp.WSCloseCode.OK]


def test_messages_and_close_codes_pass_and_a_death_is_no_normal_end(labs):
    heard = []
    for lab in (labs("mlx-vlm", bare=True), labs("mlx-vlm")):
        with SUBJECTS["mlx-vlm"].start(lab) as server:
            heard.append(asyncio.run(asyncio.wait_for(converse(server), 120)))
    assert heard == [["session.created", "session.pong", "server_busy", 1013, False]] * 2
