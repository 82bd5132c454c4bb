"""Shows in the status how llama-server samples. It takes a flag, then the GGUF, by itself."""

from fixserve.protocol.paths import Body, at
from fixserve_patches.llama_server.adapter.flags import Flags
from fixserve_patches.shared.gguf.key_table import read_keys
from fixserve_patches.shared.sampling_defaults import choose_defaults, in_gguf

# Each parameter has its name in `/props`, and the spellings of its flag.
_PARAMETERS = {
    "temperature": ("temperature", "--temp --temperature TEMPERATURE"),
    "top_p": ("top_p", "--top-p TOP_P"),
    "top_k": ("top_k", "--top-k TOP_K"),
    "min_p": ("min_p", "--min-p MIN_P"),
    "repetition_penalty": ("repeat_penalty", "--repeat-penalty REPEAT_PENALTY"),
}


def show_sampling(flags: Flags, props: Body) -> None:
    """Show the defaults that a server's `/props` has. This reads the model's file."""
    told = at(props, ("default_generation_settings", "params")) or {}
    values = {name: round(told[own], 6) for name, (own, _) in _PARAMETERS.items() if own in told}
    if not values:  # a router has none
        return
    flagged = [name for name, (_, spellings) in _PARAMETERS.items() if flags.values(spellings)]
    recommended = in_gguf(read_keys(str(props.get("model_path", ""))))
    in_use = {name: value for name, value in recommended.items() if values.get(name) == value}
    choose_defaults(values, flagged, in_use)
