"""A server with no model, for tests of fixserve's own logic. It says its prompt back, in words.

The prompts "crash" and "crash late" end it, and "crash once" does so the first time.
"""

import argparse
import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

__version__ = "1.0"


def words_of(prompt):
    return prompt.split()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200 if self.path == "/health" else 404, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body.get("prompt", "")
        marker = Path("crashed")
        if prompt == "crash" or (prompt == "crash once" and not marker.exists()):
            marker.touch()
            os._exit(1)
        if prompt == "refuse":
            return self.answer(400, {"error": {"message": "No."}})
        if not body.get("stream"):
            return self.answer(200, choice(" ".join(words_of(prompt)), "stop"))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for word in words_of(prompt):
            if word == "late":
                time.sleep(0.2)
                os._exit(1)
            self.wfile.write(b"data:  %s\n\n" % json.dumps(choice(word, None)).encode())
        self.wfile.write(b"data: %s\n\n" % json.dumps(choice("", "stop")).encode())
        return self.wfile.write(b"data: [DONE]\n\n")

    def answer(self, status, value):
        data = json.dumps(value, indent=1).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def choice(text, finish_reason):
    return {"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int)
    flags = parser.parse_args()
    ThreadingHTTPServer((flags.host, flags.port), Handler).serve_forever()
