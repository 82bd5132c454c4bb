"""A prompt beyond the context is computed anyway, and a reply with no limit is cut at 512 tokens.

Refuses that prompt at once, in the words that agents know. A reply may use the rest of the context.
"""

from fixserve import ModuleFix, attached
from fixserve_patches.mlx.context_size import context_size
from fixserve_patches.mlx_lm.adapter import server
from fixserve_patches.shared.command_line import is_on_the_command_line
from fixserve_patches.shared.context_limit import reply_limit

FIX = ModuleFix(__name__)

_UPSTREAM_LIMIT = 512


@FIX.at(server.tokenized)
def _limit(job: server.Job) -> None:
    if job.submission is None or job.submission.counts_only:
        return
    is_set = job.provider.cli_args.max_tokens != _UPSTREAM_LIMIT
    has_limit = job.submission.has_limit or is_set or is_on_the_command_line("--max-tokens")
    context = attached(job.tokenizer, "context", lambda: context_size(server.name_in(job.provider)))
    limit = job.arguments.max_tokens if has_limit else None
    job.arguments.max_tokens = reply_limit(FIX.id, len(job.prompt), context, limit)
