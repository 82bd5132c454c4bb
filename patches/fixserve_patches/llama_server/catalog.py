"""The server and its fixes. Only the gateway imports the modules that they name."""

from dataclasses import replace

from fixserve import Fix, Server
from fixserve_patches.gateway.catalog import (
    agent_notices,
    billing_line,
    compaction,
    deferred_tools,
    image_formats,
    keep_alive,
    reply_shape,
    request_fields,
    schema_check,
    supervision,
)
from fixserve_patches.gateway.choices import choices
from fixserve_patches.llama_server.adapter.version import OLDEST
from fixserve_patches.llama_server.fixes.request_checks import (
    accept_spellings,
    bound_samplers,
    refuse_what_crashes,
)
from fixserve_patches.shared.disk.folder import notice

NAME = "llama-server"
_HERE = __name__.rpartition(".")[0]
_FIXES = f"{_HERE}.fixes"
_DECODE = f"{_FIXES}.graceful_decode"

SERVER = Server(
    name=NAME,
    program="llama-server",
    install_command="brew install llama.cpp",
    backend=f"{_HERE}.backend:LlamaServer",
    oldest=str(OLDEST),
    newest_tested="1!1.0.0",
)
_SUPERVISION = supervision(NAME, streams="A stream goes on where it stopped.")


def _issue(number: int) -> str:
    return f"https://github.com/ggml-org/llama.cpp/issues/{number}"


# Within one place, earlier layers are outermost. So checkpoints are made within a request's claim
# on the KV pool.
FIXES = (
    Fix(
        id=f"{NAME}.request-checks",
        symptom="repetition_penalty is silently ignored, and odd samplers abort the server.",
        remedy=(
            "Passes parameters on under the names and in the forms that the server reads, and "
            "bounds or refuses the values that would abort it or hold it up."
        ),
        request_hooks=(accept_spellings, bound_samplers, refuse_what_crashes),
    ),
    billing_line(NAME),
    deferred_tools(NAME),
    Fix(
        id=f"{NAME}.messages-api",
        symptom="/v1/messages drops documents, and puts a user's text before the tool's result.",
        remedy="The gateway serves it from chat completions.",
        layers=(
            f"{_FIXES}.messages_api:LlamaServerMessages",
            f"{_FIXES}.messages_api.prefill:Prefill",
            f"{_FIXES}.messages_api.stop_sequences:StopSequences",
        ),
        is_guard=True,  # the guards see its requests only as chats
    ),
    Fix(
        id=f"{NAME}.responses-api",
        symptom=(
            "/v1/responses drops namespaces and custom tools, and refuses previous_response_id."
        ),
        remedy="The gateway serves it from chat completions.",
        layers=(f"{_FIXES}.responses_api:LlamaServerResponses",),
        is_guard=True,
    ),
    Fix(
        id=f"{NAME}.read-ahead",
        symptom=(
            "After a task, a template drops the model's reasoning, and the user waits as it is "
            "read again."
        ),
        remedy=(
            "Reads the conversation as it will be with the next message, while the server is idle."
        ),
        layers=(f"{_FIXES}.read_ahead:LlamaServerReadAhead", f"{_FIXES}.read_ahead:InParts"),
    ),
    agent_notices(NAME),
    compaction(NAME, layer=f"{_FIXES}.cached_compaction:LlamaServerCompaction"),
    request_fields(NAME),
    reply_shape(NAME),
    image_formats(NAME),
    keep_alive(NAME),
    Fix(
        id=f"{NAME}.model-names",
        symptom="In router mode, default_model and an --alias name no model.",
        remedy="Takes them for the model that is loaded, or for the only one.",
        layers=(f"{_FIXES}.model_names:ModelNames",),
    ),
    Fix(
        id=f"{NAME}.model-list",
        symptom="/v1/models does not tell the context size where clients look for it.",
        remedy="Adds the size that one request may use.",
        layers=(f"{_FIXES}.model_list:ModelList",),
    ),
    Fix(
        id=f"{NAME}.nul-characters",
        symptom="With a projector, all of a prompt after a NUL character is silently dropped.",
        remedy="Puts U+FFFD in its place.",
        affects="<1!0",
        layers=(f"{_FIXES}.nul_characters:NulCharacters",),
    ),
    Fix(
        id=f"{NAME}.context-limit",
        symptom="A full context is refused with a code and words that few agents know.",
        remedy="Refuses it in each API's own words, and keeps the server's beside them.",
        layers=(f"{_FIXES}.context_limit:ContextLimit",),
    ),
    Fix(
        id=f"{NAME}.long-embeddings",
        symptom="A text to embed or rerank gets 500 if it has over 512 tokens.",
        remedy=(
            "Starts the server again with a batch that holds it. It gets 400 if it does not fit "
            "the context, the memory or a batch size that was set."
        ),
        layers=(f"{_FIXES}.long_embeddings:LongEmbeddings",),
    ),
    Fix(
        id=f"{NAME}.thinking-controls",
        symptom="Most switches for thinking are ignored, and an effort may be ignored or get 400.",
        remedy=(
            "Sets the variables that the template has for them, and the server's budget. Counts "
            "the tokens of the reasoning."
        ),
        layers=(
            f"{_FIXES}.thinking_controls:Thinking",
            f"{_FIXES}.thinking_controls:ReasoningTokens",
        ),
    ),
    Fix(
        id=f"{NAME}.loop-guard",
        symptom="A model that repeats itself goes on until its limit, or the end of the context.",
        remedy=(
            "Closes a thought that loops, so that the model answers, and cuts an answer that does "
            "so for long."
        ),
        layers=(f"{_FIXES}.loop_guard:LoopGuard",),
    ),
    Fix(
        id=f"{NAME}.control-tokens",
        symptom="A tool's result that spells a control token ends its turn there.",
        remedy="Sends the prompt as tokens, in which that spelling is plain text.",
        links=(_issue(26273),),
        layers=(
            f"{_FIXES}.control_tokens:Breaks",
            f"{_FIXES}.control_tokens.as_tokens:AsTokens",
        ),
    ),
    Fix(
        id=f"{NAME}.chat-history",
        symptom="Messages are refused or dropped, such as a second system message or a cut call.",
        remedy="Finds out what the template renders, and gives it the rest in a form it takes.",
        layers=(f"{_FIXES}.chat_history:ChatHistory", f"{_FIXES}.chat_history:ListedTools"),
    ),
    choices(
        NAME,
        symptom="A request whose `n` is above the number of slots is refused.",
        layer=f"{_FIXES}.choices:ChoicesBeyondSlots",
    ),
    schema_check(NAME),
    Fix(
        id=f"{NAME}.tool-calls",
        symptom=(
            "A call stays in the reasoning or the text, and one that broke off is delivered. The "
            "grammar garbles arguments in another order, and cuts an answer that names a tag."
        ),
        remedy=(
            "Reads what the model writes freely, and uses the grammar for a call that needs it. "
            "Delivers each whole call whose meaning is certain, and all else as text."
        ),
        layers=(
            f"{_FIXES}.tool_calls:ToolCalls",
            f"{_FIXES}.tool_calls:WithoutTheGrammar",
            f"{_FIXES}.tool_calls.joined_text:JoinedText",
            f"{_FIXES}.tool_calls.code_blocks:CodeBlocks",
        ),
    ),
    Fix(
        id=f"{NAME}.constraints",
        symptom="A named tool_choice is ignored, and neither required nor strict always holds.",
        remedy="Offers only the named tool. Asks again if a call is missing or does not fit.",
        layers=(f"{_FIXES}.constraints:Constraints",),
    ),
    Fix(
        id=f"{NAME}.grammar-guard",
        symptom="A bound of 2000 or more, or a slip in a grammar, gives unconstrained text or 500.",
        remedy=(
            "Rewrites bounds up to 100,000 exactly where that is possible, and elsewhere checks "
            "the reply for what was relaxed. Relaxes a tool's schema that does not compile. A "
            "grammar that does not parse gets 400."
        ),
        links=(_issue(27087),),
        layers=(f"{_FIXES}.grammar_guard:GrammarGuard",),
    ),
    replace(
        _SUPERVISION,
        layers=(
            *_SUPERVISION.layers,
            f"{_FIXES}.supervision:RouterSupervision",
            f"{_HERE}.api_state:LoraScales",
            f"{_HERE}.api_state:RouterModels",
        ),
        on_any_release=True,
    ),
    Fix(
        id=f"{NAME}.prompt-drafts",
        symptom="A model that copies text from its prompt takes a pass for each token.",
        remedy=(
            "Turns on the server's n-gram drafts. It measures what they cost and save on the "
            "running model, and starts the server again without them if they lose."
        ),
        affects=">=1!1.0.0",
        requires=(f"{NAME}.supervision",),
        layers=(f"{_FIXES}.prompt_drafts:PromptDrafts",),
    ),
    Fix(
        id=f"{NAME}.graceful-decode",
        symptom="Requests that overfill the KV cache together all fail, or abort the server.",
        remedy=(
            "Counts tokens and images against the shared pool, with room for the draft, and queues "
            "or pauses requests. Delivers a reply that holds an invalid byte, with U+FFFD for it."
        ),
        layers=(
            f"{_DECODE}.lone_bytes:LoneBytes",
            f"{_DECODE}.kv_guard:DraftRoom",
            f"{_DECODE}.kv_guard:KvGuard",
            f"{_DECODE}.mtp_images:MtpImages",
        ),
    ),
    Fix(
        id=f"{NAME}.adapter-cache",
        symptom="With LoRA adapters, a request is answered from another adapter's cached prompt.",
        remedy=(
            "Names each request's adapters to the server, and has a prompt read anew if the "
            "server could take its start from another adapter's."
        ),
        affects="<1!0",
        links=(_issue(26207),),
        layers=(f"{_FIXES}.adapter_cache:AdapterCache",),
    ),
    # Before the disk cache, which would count a request that waits here as running.
    Fix(
        id=f"{NAME}.shared-prefix",
        symptom="Chats that start together each read their common prefix.",
        remedy="Has it read once, and copied for each by way of the disk cache.",
        affects=">=9222",
        layers=(f"{_FIXES}.shared_prefix:Gather", f"{_FIXES}.shared_prefix:ReadAndCopy"),
    ),
    Fix(
        id=f"{NAME}.disk-cache",
        symptom="After a restart, a crash or a change of model, every prompt is read again.",
        remedy=(
            "Has the slots saved to disk while the server is idle, and restores one where that is "
            "quicker than computing. The routes for that stay closed to clients."
        ),
        links=(_issue(25913),),
        layers=(f"{_FIXES}.disk_cache:DiskCache",),
        setting="disk_cache_bytes",
        notice=notice,
    ),
    Fix(
        id=f"{NAME}.ram-cache",
        symptom="After a sub-agent or a compaction, a prefix that the RAM cache has is read again.",
        remedy=(
            "Has the idle slots emptied first, so that the server looks there and finds room. "
            "Gives a long conversation's system prompt an entry of its own."
        ),
        affects=">=9222",
        layers=(f"{_FIXES}.ram_cache:RamCache",),
    ),
    Fix(
        id=f"{NAME}.checkpoint-rescue",
        symptom="Hybrid and sliding-window models read the whole prompt again after an edit.",
        remedy="Sends a new prompt turn by turn, so that the server keeps a checkpoint at each.",
        links=(_issue(22746),),
        layers=(f"{_FIXES}.checkpoint_rescue:CheckpointRescue",),
    ),
)
