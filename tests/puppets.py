"""Tiny models that say whatever a request dictates, each under a real chat template.

A reply is a list of different pieces of text, and each piece is a token. The request gives these
tokens falling biases, and a penalty for having been said. So an unmodified server generates them
in order, except where its grammar forbids one, and parses the result as it would any model's.
"""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

from real_templates import source_of

from fixserve_compat.agents.helper import CHAT, Asker
from fixserve_compat.installs.store import cached
from fixserve_compat.llama_cpp.serving import writing_python
from fixserve_compat.llama_server.serving import USUAL_FLAGS

WRITER = Path(__file__).with_name("puppet_writer.py")
# mlx-lm knows by its vocabulary that a model reasons.
THINKING_MARKS = ["<think>", "</think>", "<|channel>", "<channel|>"]


class Puppets:
    """Writes a model for each template in `replies`, which can say each of that one's replies."""

    def __init__(self, replies):
        self._pieces = {
            template: sorted({piece for reply in its_replies for piece in reply})
            for template, its_replies in replies.items()
        }
        job = json.dumps({template: self._model(template) for template in replies})

        def write(folder):
            (folder / "job.json").write_text(job)
            subprocess.run([writing_python(), "-P", WRITER, folder], check=True)

        self._folder = cached("puppets", job + WRITER.read_text(), write)

    def _model(self, template):
        source = source_of(template)
        marks = [mark for mark in THINKING_MARKS if mark in source]
        return {"template": source, "pieces": self._pieces[template], "marks": marks}

    @contextmanager
    def served_by(self, lab):
        """Give a function that has one of the models say a reply, on the lab's server."""
        is_router = lab.environment.server.name == "llama-server"
        if is_router:
            flags = ["--models-dir", self._folder / "gguf", "--models-max", 1, "--no-warmup"]
            flags += ["-c", 16384, "-np", 2, *USUAL_FLAGS]
        else:
            flags = []
        with lab.serve(*flags, variables={"LLAMA_CACHE": str(lab.directory)}) as server:

            def say(template, reply, route=CHAT, **body):
                model = template if is_router else str(self._folder / "mlx" / template)
                return Asker(server, model)(route, "Hi", **self.dictation(template, reply) | body)

            yield say

    def dictation(self, template, reply):
        assert len(set(reply)) == len(reply), "a puppet says each piece only once"
        tokens = [1 + self._pieces[template].index(piece) for piece in reply]
        tokens.append(0)
        biases = {str(token): 1.5 - place / len(tokens) for place, token in enumerate(tokens)}
        return {"logit_bias": biases, "presence_penalty": 2, "max_tokens": len(tokens) + 1}
