"""Any request with xtc_probability above 0 ends the server.

Flattens the nested list of protected tokens that the server gives the sampler.
"""

from fixserve import Changes, ModuleFix
from fixserve_patches.mlx_lm.adapter.upstream import SAMPLING

FIX = ModuleFix(__name__, affects="<0.32")


@FIX.before(SAMPLING.function("make_sampler", "* xtc_special_tokens"))
def _flatten(xtc_special_tokens: list[object] | None = None) -> Changes:
    tokens: list[object] = []
    for item in xtc_special_tokens or ():
        tokens += item if isinstance(item, list) else [item]
    return {"xtc_special_tokens": [token for token in tokens if token is not None]}
