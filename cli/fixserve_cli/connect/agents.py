"""Points each coding agent at a local server, with no change to the user's settings."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from fixserve.protocol.privacy import AGENT_HEADER
from fixserve_cli.connect.endpoint import Endpoint
from fixserve_cli.connect.qwen_settings import qwen_settings

_PROVIDER = "fixserve"
_KEY_VARIABLE = "LOCAL_SERVER_API_KEY"
_MODEL_VARIABLE = "LOCAL_SERVER_MODEL"
_QWEN_RESERVE = 33_000
_TITLE_TOKENS = 256
# A local model's prefill may take this long.
_TIMEOUT_MS = 3_600_000
_CLAUDE_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
_CLAUDE_TIME_LIMITS = (
    "API_TIMEOUT_MS",
    "CLAUDE_STREAM_IDLE_TIMEOUT_MS",
    "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS",
    "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS",
    "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS",
)
# These are emptied. They hold the user's secrets, or would send requests to a cloud.
_CLAUDE_CLEARED_VARIABLES = (
    "ANTHROPIC_API_KEY",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_VERTEX",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_GATEWAY",
)
# pi keeps 16,384 tokens free and 20,000 of a compacted conversation, whatever the context. Only the
# user's own files can set that, so its two getters are bounded here.
_PI_EXTENSION = Template("""\
import { SettingsManager } from "@mariozechner/pi-coding-agent";

for (const getter of ["getCompactionReserveTokens", "getCompactionKeepRecentTokens"]) {
  const own = SettingsManager.prototype[getter];
  SettingsManager.prototype[getter] = function () {
    return Math.min(own.call(this), $quarter);
  };
}

export default (pi) => pi.registerProvider("$name", $provider);
""")


@dataclass(frozen=True)
class Launch:
    """Holds what an agent is started with. `files` are kept in a private folder while it runs."""

    arguments: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[Path, str] = field(default_factory=dict)


def _claude(server: Endpoint, folder: Path) -> Launch:
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": server.key,
        **dict.fromkeys(_CLAUDE_MODEL_VARIABLES, server.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.reply_limit),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **dict.fromkeys(_CLAUDE_TIME_LIMITS, str(_TIMEOUT_MS)),
        # It would have the model think about a title, while the task waits.
        "CLAUDE_CODE_DISABLE_TERMINAL_TITLE": "1",
        # This also replaces the user's own headers, which may hold a key.
        "ANTHROPIC_CUSTOM_HEADERS": f"{AGENT_HEADER}: claude",
        **dict.fromkeys(_CLAUDE_CLEARED_VARIABLES, ""),
    }
    # The user's settings beat the environment, and this file beats them. The helper takes the
    # place of the key that a login has stored.
    settings = {
        "env": variables,
        "apiKeyHelper": 'echo "$ANTHROPIC_AUTH_TOKEN"',
        # That mode has each action checked by a model of Anthropic's. Now the user is asked.
        "permissions": {"disableAutoMode": "disable"},
    }
    path = folder / "settings.json"
    return Launch(["--settings", str(path)], variables, {path: json.dumps(settings, indent=2)})


def _codex(server: Endpoint, folder: Path) -> Launch:
    provider = f"model_providers.{_PROVIDER}"
    settings = {
        f"{provider}.name": _PROVIDER,
        f"{provider}.base_url": f"{server.url}/v1",
        f"{provider}.wire_api": "responses",
        f"{provider}.env_key": _KEY_VARIABLE,
        f"{provider}.http_headers.{AGENT_HEADER}": "codex",
        f"{provider}.stream_idle_timeout_ms": _TIMEOUT_MS,
        "model_provider": _PROVIDER,
        "model": server.model,
        "web_search": "disabled",
        "model_context_window": server.context,
        "model_auto_compact_token_limit": server.context - server.reply_limit,
    }
    arguments = []
    for name, value in settings.items():
        arguments += ["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"]
    return Launch(arguments, {_KEY_VARIABLE: server.key})


def _opencode(server: Endpoint, folder: Path) -> Launch:
    limit = {"context": server.context, "output": server.reply_limit}
    local = {"id": server.model, "name": server.model, "limit": limit}
    for_titles = {
        **local,
        "name": f"{server.model}, for titles",
        "limit": {**limit, "output": _TITLE_TOKENS},
        "options": {"reasoningEffort": "none"},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {
            "baseURL": f"{server.url}/v1",
            "apiKey": server.key,
            "headers": {AGENT_HEADER: "opencode"},
            "timeout": False,
            "chunkTimeout": _TIMEOUT_MS,
        },
        "models": {"local": local, "titles": for_titles},
    }
    models = {"model": f"{_PROVIDER}/local", "small_model": f"{_PROVIDER}/titles"}
    text = json.dumps({"provider": {_PROVIDER: provider}, **models})
    # opencode would put a file or a variable in place of these, even inside a model's name.
    text = text.replace("{file:", "\\u007bfile:").replace("{env:", "\\u007benv:")
    return Launch(variables={"OPENCODE_CONFIG_CONTENT": text})


def _pi(server: Endpoint, folder: Path) -> Launch:
    model = {
        "id": server.model,
        "name": server.model,
        "reasoning": True,
        "input": ["text", "image"],
        "contextWindow": server.context,
        "maxTokens": server.reply_limit,
        "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
    }
    provider = {
        "baseUrl": f"{server.url}/v1",
        "apiKey": _KEY_VARIABLE,
        "api": "openai-completions",
        "headers": {AGENT_HEADER: "pi"},
        "models": [model],
    }
    extension = _PI_EXTENSION.substitute(
        name=_PROVIDER, provider=json.dumps(provider, indent=2), quarter=server.context // 4
    )
    path = folder / "provider.ts"
    return Launch(
        ["--extension", str(path), "--provider", _PROVIDER, "--model", server.model],
        {_KEY_VARIABLE: server.key},
        {path: extension},
    )


def _aider(server: Endpoint, folder: Path) -> Launch:
    name = f"openai/{server.model}"
    api_base = f"{server.url}/v1"
    # These beat every other place where aider looks for a key or an address.
    parameters = {
        "api_base": api_base,
        "api_key": server.key,
        "timeout": _TIMEOUT_MS // 1000,
        "extra_headers": {AGENT_HEADER: "aider"},
    }
    metadata = {
        "max_input_tokens": server.context,
        "max_output_tokens": server.reply_limit,
        "litellm_provider": "openai",
        "mode": "chat",
    }
    settings_file = folder / "models.yml"
    metadata_file = folder / "sizes.json"
    arguments = ["--model", name, "--weak-model", name, "--editor-model", name]
    # By itself it sums its history up from a sixteenth of the context on.
    arguments += ["--max-chat-history-tokens", str(server.context // 4)]
    arguments += ["--model-settings-file", str(settings_file)]
    arguments += ["--model-metadata-file", str(metadata_file)]
    files = {
        settings_file: json.dumps([{"name": name, "extra_params": parameters}], ensure_ascii=False),
        metadata_file: json.dumps({name: metadata}),
    }
    return Launch(arguments, {"OPENAI_API_BASE": api_base, "OPENAI_API_KEY": server.key}, files)


def _qwen_code(server: Endpoint, folder: Path) -> Launch:
    generation = {
        "contextWindowSize": _window_for_qwen_code(server.context),
        "timeout": _TIMEOUT_MS,
        "streamIdleTimeoutMs": _TIMEOUT_MS,
        "customHeaders": {AGENT_HEADER: "qwen-code"},
    }
    model = {
        # A name with a dollar sign would be expanded here, but not inside a variable's value.
        "id": f"${_MODEL_VARIABLE}",
        "envKey": _KEY_VARIABLE,
        "baseUrl": f"{server.url}/v1",
        "generationConfig": generation,
    }
    # These beat the user's settings. An empty name stands for the main model.
    overrides = {"modelProviders": {"openai": [model]}, "fastModel": "", "compactionModel": ""}
    # The user's settings beat these. By default, the model would check each action, guess the next
    # message and take notes, all on a server that can do one thing at a time.
    defaults = {
        "tools": {"approvalMode": "default"},
        "ui": {"enableFollowupSuggestions": False},
        "memory": {"enableManagedAutoMemory": False, "enableManagedAutoDream": False},
        "privacy": {"usageStatisticsEnabled": False},
    }
    variables, files = qwen_settings(folder, overrides, defaults)
    variables |= {
        _KEY_VARIABLE: server.key,
        _MODEL_VARIABLE: server.model,
        "QWEN_CODE_MAX_OUTPUT_TOKENS": str(server.reply_limit),
        "QWEN_STREAM_MAX_LIFETIME_MS": "0",
        "QWEN_DISABLE_AUTO_TITLE": "1",
    }
    return Launch(["--auth-type", "openai", "--model", server.model], variables, files)


def _window_for_qwen_code(context: int) -> int:
    """Return the size to tell it of, so that it compacts as late as it safely can.

    It keeps 33,000 tokens of any larger window free, and only 15% of one that is no larger.
    """
    small = min(context, _QWEN_RESERVE)
    return context if context - _QWEN_RESERVE >= 0.85 * small else small


@dataclass(frozen=True)
class Agent:
    """A coding agent: its `command`, how to start it, and the command that installs it.

    With `least_context` it gets through ten tool turns without compacting. `launch` gives it
    `roomy_context` where that fits.
    """

    command: str
    launch: Callable[[Endpoint, Path], Launch]
    installation: str
    least_context: int
    roomy_context: int = 131_072


AGENTS = {
    "claude": Agent("claude", _claude, "npm install -g @anthropic-ai/claude-code", 40_960),
    "codex": Agent("codex", _codex, "npm install -g @openai/codex", 20_480),
    "opencode": Agent("opencode", _opencode, "npm install -g opencode-ai", 16_384),
    "pi": Agent("pi", _pi, "npm install -g @mariozechner/pi-coding-agent", 8_192, 65_536),
    "aider": Agent("aider", _aider, "uv tool install --python 3.12 aider-chat", 16_384, 32_768),
    "qwen-code": Agent("qwen", _qwen_code, "npm install -g @qwen-code/qwen-code", 32_768),
}
