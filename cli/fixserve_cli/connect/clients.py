"""Gives a server's settings in the words of clients that fixserve does not start."""

import json
import textwrap
from collections.abc import Mapping

from fixserve.errors import printable
from fixserve_cli.connect.endpoint import Endpoint


def instructions(server: Endpoint) -> str:
    """Return the address, model, context and key, and where each client asks for them."""
    base = f"{server.url}/v1"
    general = {
        "Address": base,
        "Model": server.model,
        "Context": server.context,
        "Key": server.key,
        "For Anthropic's API": server.url,
    }
    cline = {
        "API Provider": "OpenAI Compatible",
        "Base URL": base,
        "API Key": server.key,
        "Model ID": server.model,
        "Context Window Size": server.context,
        "Max Output Tokens": server.reply_limit,
    }
    open_webui = {"URL": base, "API Key": server.key, "Model IDs": server.model}
    sections = {
        "Any client": _as_fields(general),
        "Cline, in its settings": _as_fields(cline),
        "Zed, in settings.json. Enter the key in the agent's settings": _for_zed(server),
        "Continue, in config.yaml": _for_continue(server),
        "Open WebUI, under Admin Settings > Connections > OpenAI": _as_fields(open_webui),
    }
    return "\n\n".join(
        f"{title}\n{textwrap.indent(text, '  ')}" for title, text in sections.items()
    )


def _as_fields(values: Mapping[str, object]) -> str:
    return "\n".join(f"{name:<21}{printable(str(value))}" for name, value in values.items())


def _for_zed(server: Endpoint) -> str:
    model = {
        "name": server.model,
        "max_tokens": server.context,
        "max_output_tokens": server.reply_limit,
    }
    provider = {"api_url": f"{server.url}/v1", "available_models": [model]}
    return json.dumps({"language_models": {"openai_compatible": {"fixserve": provider}}}, indent=2)


def _for_continue(server: Endpoint) -> str:
    # A JSON string is a YAML string too, whatever it holds.
    return textwrap.dedent(f"""\
        models:
          - name: fixserve
            provider: openai
            model: {json.dumps(server.model)}
            apiBase: {json.dumps(f"{server.url}/v1")}
            apiKey: {json.dumps(server.key)}
            capabilities: [tool_use]
            defaultCompletionOptions:
              contextLength: {server.context}
              maxTokens: {server.reply_limit}""")
