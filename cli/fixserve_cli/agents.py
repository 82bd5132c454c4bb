"""Points each coding agent at a local server, with no change to the user's settings."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from fixserve.protocol.privacy import AGENT_HEADER

_PROVIDER = "fixserve"
_KEY_VARIABLE = "LOCAL_SERVER_API_KEY"
_MAX_REPLY_TOKENS = 32000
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


@dataclass(frozen=True)
class Endpoint:
    """The server and model for an agent. `url` has no /v1, and `key` may be a dummy."""

    url: str
    key: str
    model: str
    context: int

    @property
    def reply_limit(self) -> int:
        """The most tokens of a reply. Agents keep this much of the context free."""
        return min(_MAX_REPLY_TOKENS, self.context // 4)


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
        "API_TIMEOUT_MS": str(_TIMEOUT_MS),
        # This also replaces the user's own headers, which may hold a key.
        "ANTHROPIC_CUSTOM_HEADERS": f"{AGENT_HEADER}: claude",
        **dict.fromkeys(_CLAUDE_CLEARED_VARIABLES, ""),
    }
    # The user's settings beat the environment, and this file beats them. The helper takes the
    # place of the key that a login has stored.
    settings = {"env": variables, "apiKeyHelper": 'echo "$ANTHROPIC_AUTH_TOKEN"'}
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
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {
            "baseURL": f"{server.url}/v1",
            "apiKey": server.key,
            "headers": {AGENT_HEADER: "opencode"},
        },
        "models": {"local": {"id": server.model, "name": server.model, "limit": limit}},
    }
    model = f"{_PROVIDER}/local"
    text = json.dumps({"provider": {_PROVIDER: provider}, "model": model, "small_model": model})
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
    described = json.dumps(provider, indent=2)
    path = folder / "provider.ts"
    return Launch(
        ["--extension", str(path), "--provider", _PROVIDER, "--model", server.model],
        {_KEY_VARIABLE: server.key},
        {path: f'export default (pi) => pi.registerProvider("{_PROVIDER}", {described});\n'},
    )


def _aider(server: Endpoint, folder: Path) -> Launch:
    name = f"openai/{server.model}"
    api_base = f"{server.url}/v1"
    # These beat every other place where aider looks for a key or an address.
    parameters = {
        "api_base": api_base,
        "api_key": server.key,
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
    arguments += ["--model-settings-file", str(settings_file)]
    arguments += ["--model-metadata-file", str(metadata_file)]
    files = {
        settings_file: json.dumps([{"name": name, "extra_params": parameters}], ensure_ascii=False),
        metadata_file: json.dumps({name: metadata}),
    }
    return Launch(arguments, {"OPENAI_API_BASE": api_base, "OPENAI_API_KEY": server.key}, files)


@dataclass(frozen=True)
class Agent:
    """A coding agent: how to start it, and the command that installs it."""

    launch: Callable[[Endpoint, Path], Launch]
    installation: str


AGENTS = {
    "claude": Agent(_claude, "npm install -g @anthropic-ai/claude-code"),
    "codex": Agent(_codex, "npm install -g @openai/codex"),
    "opencode": Agent(_opencode, "npm install -g opencode-ai"),
    "pi": Agent(_pi, "npm install -g @mariozechner/pi-coding-agent"),
    "aider": Agent(_aider, "uv tool install --python 3.12 aider-chat"),
}
