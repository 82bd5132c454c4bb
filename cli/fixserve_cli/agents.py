"""How each coding agent is told to use a local server, with no change to the user's settings."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from fixserve.protocol.privacy import AGENT_HEADER

_PROVIDER = "fixserve"
_KEY_VARIABLE = "LOCAL_SERVER_API_KEY"
_LONGEST_REPLY = 32000
# A local model may take this long to read a prompt.
_PATIENCE_MS = 3_600_000
_CLAUDE_MODELS = ["MODEL", "SMALL_FAST_MODEL"]
_CLAUDE_MODELS += (f"DEFAULT_{name}_MODEL" for name in ("HAIKU", "SONNET", "OPUS", "FABLE"))
_CLAUDE_CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "GATEWAY")


@dataclass(frozen=True)
class Endpoint:
    """`url` has no /v1. `key` is the server's own, or a dummy."""

    url: str
    key: str
    model: str
    context: int

    @property
    def reply_limit(self) -> int:
        """Agents keep this much of the context free."""
        return min(_LONGEST_REPLY, self.context // 4)


@dataclass(frozen=True)
class Launch:
    """`files` go into a private folder for as long as the agent runs."""

    arguments: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[Path, str] = field(default_factory=dict)


def _claude(server: Endpoint, folder: Path) -> Launch:
    variables = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_AUTH_TOKEN": server.key}
    variables |= {f"ANTHROPIC_{name}": server.model for name in _CLAUDE_MODELS}
    variables |= {
        "CLAUDE_CODE_SUBAGENT_MODEL": server.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.reply_limit),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(_PATIENCE_MS),
        # This also replaces the user's own headers, which may hold a key.
        "ANTHROPIC_CUSTOM_HEADERS": f"{AGENT_HEADER}: claude",
    }
    clouds = [f"CLAUDE_CODE_USE_{name}" for name in _CLAUDE_CLOUDS]
    secrets = ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"]
    variables |= dict.fromkeys([*secrets, *clouds], "")
    # The user's settings beat the environment, and this file beats them. The helper takes the
    # place of the key that a login has stored.
    settings = {"env": variables, "apiKeyHelper": 'echo "$ANTHROPIC_AUTH_TOKEN"'}
    path = folder / "settings.json"
    return Launch(["--settings", str(path)], variables, {path: json.dumps(settings, indent=2)})


def _codex(server: Endpoint, folder: Path) -> Launch:
    provider = {"name": _PROVIDER, "base_url": f"{server.url}/v1", "wire_api": "responses"}
    settings: dict[str, object] = {
        f"model_providers.{_PROVIDER}.{name}": value
        for name, value in {
            **provider,
            "env_key": _KEY_VARIABLE,
            f"http_headers.{AGENT_HEADER}": "codex",
            "stream_idle_timeout_ms": _PATIENCE_MS,
        }.items()
    }
    settings |= {"model_provider": _PROVIDER, "model": server.model, "web_search": "disabled"}
    settings["model_context_window"] = server.context
    settings["model_auto_compact_token_limit"] = server.context - server.reply_limit
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    return Launch([word for pair in pairs for word in ("-c", pair)], {_KEY_VARIABLE: server.key})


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
    chosen = dict.fromkeys(("model", "small_model"), f"{_PROVIDER}/local")
    text = json.dumps({"provider": {_PROVIDER: provider}, **chosen})
    # opencode would put a file or a variable in place of these, even inside a model's name.
    text = text.replace("{file:", "\\u007bfile:").replace("{env:", "\\u007benv:")
    return Launch(variables={"OPENCODE_CONFIG_CONTENT": text})


def _pi(server: Endpoint, folder: Path) -> Launch:
    model = {
        "id": server.model,
        "name": server.model,
        "reasoning": True,
        "input": ["text", "image"],
    }
    limits = {"contextWindow": server.context, "maxTokens": server.reply_limit}
    free = dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0)
    provider = {
        "baseUrl": f"{server.url}/v1",
        "apiKey": _KEY_VARIABLE,
        "api": "openai-completions",
        "headers": {AGENT_HEADER: "pi"},
    }
    described = json.dumps({**provider, "models": [{**model, **limits, "cost": free}]}, indent=2)
    path = folder / "provider.ts"
    return Launch(
        ["--extension", str(path), "--provider", _PROVIDER, "--model", server.model],
        {_KEY_VARIABLE: server.key},
        {path: f'export default (pi) => pi.registerProvider("{_PROVIDER}", {described});\n'},
    )


def _aider(server: Endpoint, folder: Path) -> Launch:
    name, settings, metadata = (
        f"openai/{server.model}",
        folder / "models.yml",
        folder / "sizes.json",
    )
    # These beat every other place where aider looks for a key or an address.
    own = {"api_base": f"{server.url}/v1", "api_key": server.key}
    parameters = {**own, "extra_headers": {AGENT_HEADER: "aider"}}
    sizes = {"max_input_tokens": server.context, "max_output_tokens": server.reply_limit}
    roles = [word for role in ("", "weak-", "editor-") for word in (f"--{role}model", name)]
    return Launch(
        [*roles, "--model-settings-file", str(settings), "--model-metadata-file", str(metadata)],
        {"OPENAI_API_BASE": own["api_base"], "OPENAI_API_KEY": server.key},
        {
            settings: json.dumps([{"name": name, "extra_params": parameters}], ensure_ascii=False),
            metadata: json.dumps({name: {**sizes, "litellm_provider": "openai", "mode": "chat"}}),
        },
    )


@dataclass(frozen=True)
class Agent:
    launch: Callable[[Endpoint, Path], Launch]
    installation: str


AGENTS = {
    "claude": Agent(_claude, "npm install -g @anthropic-ai/claude-code"),
    "codex": Agent(_codex, "npm install -g @openai/codex"),
    "opencode": Agent(_opencode, "npm install -g opencode-ai"),
    "pi": Agent(_pi, "npm install -g @mariozechner/pi-coding-agent"),
    "aider": Agent(_aider, "uv tool install --python 3.12 aider-chat"),
}
