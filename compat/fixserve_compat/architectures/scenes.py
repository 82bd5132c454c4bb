"""The requests that a model is checked with, and the order in which a server gets them."""

import http.client
import json
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from fixserve_compat.harness.live import LiveServer, Reply
from fixserve_compat.workloads.chats import Messages

ROUTE = "/v1/chat/completions"
LONGEST_REPLY = 8
_SENTENCE = "Pack my box with five dozen jugs of olive oil, then quiz the lazy fox about it. "
_ARRIVAL_SECONDS = 0.15


@dataclass(frozen=True)
class Client:
    """Talks to one server. A message may have `images`, as numbers, for `body` to fill in.

    `paths` are the settings that send a request down each of the server's paths. With the
    settings in `blocker`, a request holds the server until those after it have all arrived.
    """

    server: LiveServer
    body: Callable[[Messages], dict[str, Any]]
    paths: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: {"alone": {}})
    blocker: Mapping[str, Any] | None = None
    # Characters for each unit of a message's length.
    scale: int = 1


@dataclass(frozen=True)
class Exchange:
    """One scene's request and reply."""

    scene: str
    messages: Messages
    reply: Reply


def play(client: Client, *, batches: bool = True, chats: bool = True) -> list[Exchange]:
    """Run the scenes on a server that has just started."""
    player = _Player(client)
    if batches:
        _batches(player)
    if chats:
        for number, (path, settings) in enumerate(client.paths.items()):
            _one_chat(player, path, "STUV"[number], settings)
    return player.exchanges


def _one_chat(player: "_Player", path: str, tag: str, settings: Mapping[str, Any]) -> None:
    def ask(name: str, messages: Messages) -> Reply:
        return player.ask(f"{path}: {name}", messages, settings)

    first = player.chat(tag, 40, 20, 20, 15, 10, 10)
    second = [*first, _say("assistant", ask("cold", first).text), _say("user", "Go on.")]
    ask("next turn", second)
    ask("regenerate", second)
    ask("next turn, reply rewritten", [*first, _say("assistant", "Yes."), _say("user", "Why?")])
    cut = first[5] | {"content": f"{first[5]['content'][:-3]}?"}
    ask("edit the last message", [*first[:5], cut])
    ask("edit", [*first[:3], _say("user", "Otherwise.")])
    ask("new chat", [first[0], _say("user", "A new chat.", 2)])


def _batches(player: "_Player") -> None:
    unequal = [player.chat("A", 30, 10, 25, 20), player.chat("B", 4, 3), player.chat("C", 15, 45)]
    # The bare server pads nothing here, but their turns end in different places.
    lengths = ((15, 10, 10, 35), (15, 35, 10, 10), (25, 15, 20, 10))
    equal = [player.chat(tag, *turns) for tag, turns in zip("DEF", lengths, strict=True)]
    for kind, chats in (("unequal", unequal), ("equal", equal)):
        replies = player.together(f"{kind} batch, cold", chats)
        warm = [
            [*chats[0][:3], _say("user", "Edit.")],
            [chats[1][0], _say("user", "A longer question than before.", 1)],
            [*chats[2], _say("assistant", replies[2].text), _say("user", "Why?")],
        ]
        if kind == "equal":
            warm = [[*chat, _say("assistant", "Yes."), _say("user", "Why?")] for chat in chats]
        player.together(f"{kind} batch, warm", warm)
        for row, messages in enumerate(warm, 1):
            player.ask(f"{kind} batch, row {row} alone afterwards", messages, {})


def _say(role: str, content: str, *images: int) -> dict[str, Any]:
    message: dict[str, Any] = {"role": role, "content": content}
    if images:
        message["images"] = list(images)
    return message


class _Player:
    """Sends the requests and keeps the exchanges. Once the server hangs, it sends no more."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._hung: Reply | None = None
        self.exchanges: list[Exchange] = []

    def chat(self, tag: str, *lengths: int) -> Messages:
        """Return a system prompt, then user and assistant in turn, with texts of these lengths.

        The first question has an image. `tag` is a letter that makes the chat unlike the others.
        """
        scale = self._client.scale
        messages = []
        for turn, length in enumerate(lengths):
            size = length * scale
            start = ord(tag) % 7 + 3 * turn
            text = f"{tag} {_SENTENCE[start:]}{_SENTENCE * scale}"[:size].rstrip().ljust(size, ".")
            if turn == 0:
                messages.append(_say("system", text))
            elif turn == 1:
                messages.append(_say("user", text, ord(tag) % 4))
            else:
                messages.append(_say("user" if turn % 2 else "assistant", text))
        return messages

    def ask(self, scene: str, messages: Messages, settings: Mapping[str, Any]) -> Reply:
        reply = self._send(messages, {"max_tokens": 6, **settings})
        self.exchanges.append(Exchange(scene, messages, reply))
        return reply

    def together(self, scene: str, chats: list[Messages]) -> list[Reply]:
        """Send chats at once. Their replies differ in length, so rows leave a running batch."""
        limits = [{"max_tokens": LONGEST_REPLY - 2 * row} for row in range(len(chats))]
        with ThreadPoolExecutor(len(chats)) as pool:
            with self._held():
                pending = pool.map(self._send, chats, limits)
            replies = list(pending)
        for row, (messages, reply) in enumerate(zip(chats, replies, strict=True), 1):
            self.exchanges.append(Exchange(f"{scene}, row {row}", messages, reply))
        return replies

    def _send(self, messages: Messages, settings: Mapping[str, Any]) -> Reply:
        if self._hung:
            return self._hung
        reply = self._client.server.post(ROUTE, {**self._client.body(messages), **settings})
        if (reply.broken or "").startswith(("TimeoutError", "hangs")):
            self._hung = reply
        return reply

    @contextmanager
    def _held(self) -> Iterator[None]:
        """Keep the server busy with an endless stream, so that requests queue meanwhile."""
        blocker = self._client.blocker
        if blocker is None or self._hung:
            yield
            return
        server = self._client.server
        body = self._client.body([_say("user", "Wait.")]) | {"stream": True, **blocker}
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=server.timeout)
        with closing(connection):
            response = None
            with suppress(OSError, http.client.HTTPException):  # the scene will show a dead server
                connection.request("POST", ROUTE, json.dumps(body), server.headers)
                response = connection.getresponse()
            yield
            time.sleep(_ARRIVAL_SECONDS)
            if response:
                response.close()
