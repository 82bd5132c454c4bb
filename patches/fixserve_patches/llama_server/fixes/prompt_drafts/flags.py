"""Decides whether llama-server is started with its own drafts from the prompt, and with which."""

import re
from collections.abc import Sequence
from pathlib import Path

from fixserve_patches.llama_server.adapter.model_paths import is_router, models_of
from fixserve_patches.llama_server.adapter.setup import model_state
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.shared.disk.identity import model_files

# After so many tokens that stand earlier in the conversation, a draft has the next so many. With
# the token before it, each fills a multiple of four rows, which is what a CPU computes at once.
MATCHED = 8
DRAFTED = 15
_LONG = ("--spec-ngram-simple-size-n", str(MATCHED), "--spec-ngram-simple-size-m", str(DRAFTED))
# The server tries this second kind where the first has no match.
_SHORT = ("--spec-ngram-map-k-size-n", "3", "--spec-ngram-map-k-size-m", "3")
# A smaller model is fast anyway, and seldom copies well.
SMALLEST_MODEL_BYTES = 500 * 10**6
_OWN_DRAFTS = r"--(spec|draft|lookup|fim)\b.*|-md|-hfr?d|-lc[sd]|--(model|hfd?-repo)(-draft)"
_GENERATES_NOTHING = r"--(embeddings?|rerank(ing)?|embd-.*-default)"
_DRAFT_FILE = re.compile("mtp|draft|eagle|dflash|dspark", re.IGNORECASE)


def for_drafts(server: LlamaServer) -> Sequence[str]:
    """Return the flags that turn the drafts on."""
    # The second kind aborts the server if a conversation shrinks during a reply.
    if server.flags.switch("--context-shift CONTEXT_SHIFT", "--no-context-shift"):
        return ("--spec-type", "ngram-simple", *_LONG)
    return ("--spec-type", "ngram-simple,ngram-map-k", *_LONG, *_SHORT)


def why_not(server: LlamaServer) -> str | None:
    """Return why this server is to run without these drafts, or None. It may be an empty text."""
    flags = server.flags
    if flags.matches(_OWN_DRAFTS) or flags.matches(_GENERATES_NOTHING):
        return ""
    if is_router(flags):
        return "Off for a router, whose models would all have to share one choice."
    (model,) = models_of(flags, server.variables)
    # The server may use a draft model that has come with a download.
    if any(_DRAFT_FILE.search(file.name) for file in model.files) and len(model.files) > 1:
        return ""
    if sum(map(_bytes_of_all_parts, model.files)) < SMALLEST_MODEL_BYTES:
        return ""
    if any(model_state(str(file), flags).is_recurrent for file in model.files):
        return "Off for a model with a recurrent state, which the server would copy for each draft."
    return None


def _bytes_of_all_parts(file: Path) -> int:
    return sum(part.stat().st_size for part in model_files(str(file)) if part.exists())
