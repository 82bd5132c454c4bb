"""A prompt beyond the context is computed anyway, and a reply with no limit is cut at 512 tokens.

Refuses that prompt at once, in the words that agents know. A reply may use the rest of the context.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx.context_size import context_size
from fixserve_patches.mlx_lm.adapter import server
from fixserve_patches.shared.command_line import is_on_the_command_line
from fixserve_patches.shared.context_limit import reply_limit

FIX = ModuleFix(__name__)

_UPSTREAM_LIMIT = 512


@FIX.at(server.tokenized)
def _limit_reply(job: server.Job) -> None:
    if not job.submission.is_from_client or job.submission.counts_only:
        return
    has_limit = job.submission.has_limit or _server_sets_a_limit(job)
    limit = job.arguments.max_tokens if has_limit else None
    job.arguments.max_tokens = reply_limit(FIX.id, len(job.prompt), _context_size(job), limit)


def _server_sets_a_limit(job: server.Job) -> bool:
    is_default = job.provider.cli_args.max_tokens == _UPSTREAM_LIMIT
    return not is_default or is_on_the_command_line("--max-tokens")


def _context_size(job: server.Job) -> int | None:
    state = job.model_state
    if not state.has_read_context_size:
        state.context_size = context_size(server.name_in(job.provider))
        state.has_read_context_size = True
    return state.context_size
