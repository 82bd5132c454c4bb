"""The prompt cache has no byte limit, and holds a whole copy of a conversation for each turn.

A turn takes the place of the one that it continues. The checkpoint_bytes setting bounds the rest.
"""

from fixserve import ModuleFix
from fixserve_patches.lm_studio.adapter import engine
from fixserve_patches.lm_studio.fixes.prompt_cache.conversations import Conversations
from fixserve_patches.mlx_lm.adapter import store

_REPORT = "https://github.com/lmstudio-ai/mlx-engine/issues/359"
FIX = ModuleFix(__name__, links=[_REPORT], seams=store.REMOVAL)


@FIX.after(engine.making_store)
def _make_store(result: store.Store, /) -> Conversations:
    return Conversations(result, FIX.id)
