"""A request that names a folder or a repository has the Python code in it run.

Answers 403, unless the command line names that model or has --trust-remote-code.
"""

from fixserve import ModuleFix, Proceed, Scoped
from fixserve_patches.mlx import untrusted_code
from fixserve_patches.mlx_lm.adapter import server, types, upstream

FIX = ModuleFix(__name__, affects="<0.32")

# This is set only while the server loads a model, so that other programs are spared.
_flags = Scoped[types.Flags]()


@FIX.around(server.loading)
def _note_flags(proceed: Proceed[object], provider: types.ModelProvider, /) -> object:
    with _flags.set(provider.cli_args):
        return proceed()


def _check_trust(folder: object) -> None:
    """Refuse to run the code in a model's folder, unless the command line allows that."""
    flags = _flags.get()
    if flags is not None and not flags.trust_remote_code:
        named = [name for name in (flags.model, flags.draft_model) if name]
        untrusted_code.refuse_unless_named(FIX.id, folder, named)


@FIX.after(upstream.UTILS.function("load_config"))
def _check_model_file(result: dict[str, object], /, model_path: object) -> None:
    if result.get("model_file") is not None:
        _check_trust(model_path)


FIX.wraps.append(untrusted_code.on_transformers_code(_check_trust))
