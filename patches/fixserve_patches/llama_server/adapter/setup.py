"""Finds what the fixes need to know of a running llama-server, from the server and its flags."""

from dataclasses import dataclass, field

from fixserve.protocol.paths import Body, at
from fixserve_patches.llama_server.adapter.flags import Flags
from fixserve_patches.shared.gguf.key_table import read_keys
from fixserve_patches.shared.gguf.model_state import ModelState

# The server knows Ling 3.0's template by these, and has a parser for it alone.
_LING_3 = ("<role>ASSISTANT</role>", "<arg_key>")
_RANDOM_SEED = 2**32 - 1
OWN_SLOTS = 4
CHECKPOINTS = "-ctxcp --ctx-checkpoints --swa-checkpoints CTX_CHECKPOINTS"
USUAL_CHECKPOINTS = 32
USUAL_DRAFT = 16
_NGRAM_DRAFT = 64
DRAFT_MODEL = (
    "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf "
    "MODEL_DRAFT SPEC_DRAFT_MODEL HFD_REPO SPEC_DRAFT_HF_REPO"
)


@dataclass(frozen=True)
class Setup:
    """A server's set-up. A slot may hold `context`, and all share `pool`. 0 is unknown or none."""

    context: int
    pool: int
    slots: int
    draft: int
    token_limit: int | None
    random_seed: bool
    has_grammar: bool
    checkpoints: int
    micro_batch: int
    shifts_context: bool
    media_marker: str
    recurrent: bool = False
    is_router: bool = False
    sees_images: bool = False
    takes_media: bool = False
    has_adapters: bool = False
    model_path: str = ""
    # The name under which the server lists its model.
    alias: str = ""
    build: str = ""
    # This says that it can go back only to a checkpoint, even if it is told to keep none.
    cannot_trim: bool = False
    joins_text_around_calls: bool = False
    reasoning_format: str = ""
    chat_template: str = field(default="", compare=False, repr=False)
    model: ModelState = field(default_factory=lambda: ModelState({}), compare=False)


def alias_in(props: Body) -> str:
    """Return the name of the model that a server's `/props` describe."""
    return str(props.get("model_alias") or props.get("model_path") or "")


def read_setup(flags: Flags, props: dict[str, object]) -> Setup:
    """Return the set-up from a server's flags and its `/props`. This reads the model's file."""
    defaults = props.get("default_generation_settings")
    defaults = defaults if isinstance(defaults, dict) else {}
    context = int(defaults.get("n_ctx") or 0)
    slots = int(str(props.get("total_slots", 1)))
    per_slot = flags.number("--kv-unified-per-slot KV_UNIFIED_PER_SLOT", 0)
    pool = max(context, flags.number("-c --ctx-size CTX_SIZE", 0) or slots * per_slot)
    limit = flags.number("-n --predict --n-predict N_PREDICT", -1)
    model = model_state(str(props.get("model_path", "")), flags)
    template = str(props.get("chat_template") or "")
    needs_them = needs_checkpoints(model, flags)
    return Setup(
        context=context,
        alias=alias_in(props),
        pool=pool if shares_rows(flags, slots) and context and slots > 1 else 0,
        slots=slots,
        draft=_draft_length(flags),
        token_limit=limit if limit >= 0 else None,
        random_seed=(defaults.get("params") or {}).get("seed", _RANDOM_SEED) == _RANDOM_SEED,
        has_grammar=flags.matches("--grammar(-file)?|-jf?|--json-schema(-file)?"),
        checkpoints=flags.number(CHECKPOINTS, USUAL_CHECKPOINTS) if needs_them else 0,
        micro_batch=micro_batch_of(flags),
        shifts_context=bool(flags.switch("--context-shift CONTEXT_SHIFT", "--no-context-shift")),
        media_marker=str(props.get("media_marker", "<__media__>")),
        recurrent=model.is_recurrent,
        model=model,
        model_path=str(props.get("model_path", "")),
        build=str(props.get("build_info", "")),
        cannot_trim=needs_them,
        has_adapters=flags.matches("--lora(-scaled)?"),
        chat_template=template,
        joins_text_around_calls=all(mark in template for mark in _LING_3),
        reasoning_format=flags.value("--reasoning-format THINK") or "",
        is_router=props.get("role") == "router",
        sees_images=bool(at(props, ("modalities", "vision"))),
        takes_media=any((at(props, ("modalities",)) or {}).values()),
    )


def model_state(path: str, flags: Flags) -> ModelState:
    """Return the shape of a model's state, from its GGUF keys and `--override-kv`."""
    keys = read_keys(path)
    for row in flags.values("--override-kv"):
        for override in row.split(","):
            key, _, number = override.partition("=int:")
            if number.isdecimal():
                keys[key] = int(number)
    return ModelState(keys)


def needs_checkpoints(model: ModelState, flags: Flags) -> bool:
    """Return whether the server reuses prompts, and can go back only to a checkpoint for that."""
    if flags.forbids_prompt_cache():
        return False
    return takes_checkpoints(model, flags)


def takes_checkpoints(model: ModelState, flags: Flags) -> bool:
    """Return whether the server makes checkpoints, as it does even if it reuses no prompt."""
    return model.is_recurrent or (model.window > 0 and not flags.switch("--swa-full SWA_FULL"))


def shares_rows(flags: Flags, slots: int) -> bool:
    """Return whether all slots have one KV cache, as they do if the server chooses their number."""
    if flags.switch("-kvu --kv-unified KV_UNIFIED", "-no-kvu --no-kv-unified"):
        return True
    return flags.number("-np --parallel N_PARALLEL", -1) < 0 and slots == OWN_SLOTS


def micro_batch_of(flags: Flags) -> int:
    """Return the most tokens that the model computes at a time."""
    return flags.number("-ub --ubatch-size UBATCH", 512)


def _draft_length(flags: Flags) -> int:
    """Return the most tokens that speculative decoding drafts, or 0 if it is off."""
    kinds = set(flags.kinds_of_draft())
    if kinds <= {"none"} and not flags.value(DRAFT_MODEL) and not flags.matches("--fim-.*-spec"):
        return 0
    names = "--spec-draft-n-max --draft --draft-n --draft-max SPEC_DRAFT_N_MAX DRAFT_MAX"
    length = flags.number(names, USUAL_DRAFT)
    if any("ngram" in kind for kind in kinds):
        return max(length, flags.number("--spec-ngram-mod-n-max", _NGRAM_DRAFT))
    return length


def drafts_with_a_state(flags: Flags) -> bool:
    """Return whether drafts come from something that has a state of its own, as n-grams do not."""
    has_other_kind = any("ngram" not in kind for kind in flags.kinds_of_draft())
    return bool(flags.value(DRAFT_MODEL)) or has_other_kind
