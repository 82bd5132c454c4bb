"""A third party's server, which repeats the last message. The test installs it as release 1.0."""

import argparse
import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def is_first_time(name):
    """Return True only once, also across restarts."""
    was_seen = Path(name).exists()
    Path(name).touch()
    return not was_seen


class Model:
    def __init__(self):
        self.ending = "."

    def step(self, word):
        if word == "hang" and is_first_time("hung"):
            time.sleep(600)
        if word == "crash" and is_first_time("crashed"):
            os._exit(1)
        if word == "quit":
            os._exit(7)
        return word

    def words_of(self, text):
        return text.split()

    def generate(self, text, separator=" "):
        return separator.join(self.step(word) for word in self.words_of(text)) + self.ending


MODEL = Model()


def greeting():
    return "helo"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, json.dumps({"data": [], "socket": self.server.socket.family.name}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions":
            self.answer(404, "{}")
            return
        message = {"role": "assistant", "content": MODEL.generate(body["messages"][-1]["content"])}
        if not body.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            self.answer(200, json.dumps({"choices": [choice]}))
            return
        choices = [{"delta": message}, {"delta": {}, "finish_reason": "stop"}]
        events = [json.dumps({"choices": [{"index": 0, **choice}]}) for choice in choices]
        text = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
        self.answer(200, text, "text/event-stream")

    def answer(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int)
    parser.add_argument("--worker", action="store_true")
    options = parser.parse_args()
    if options.worker:
        # It never listens. Its first run fails, and its second ends for good.
        raise SystemExit(1 if is_first_time("worked") else 7)
    ThreadingHTTPServer((options.host, options.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
