"""Random histories, in which each text is a word of its own, and their form in each API."""

import json

FAMILIES = [
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "google-gemma-4-31B-it",
    "GLM-4.7-Flash",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "openai-gpt-oss-120b",
    "MiniMax-M2",
    "deepseek-ai-DeepSeek-V3.1",
    "ibm-granite-granite-4.0",
    "microsoft-Phi-3.5-mini-instruct",
]
FUNCTION = {"name": "look", "description": "Lists a folder."}
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string", "description": "Any."}}}
TOOLS = [{"type": "function", "function": {**FUNCTION, "parameters": PARAMETERS}}]


class History:
    """A random chat. `messages` are in OpenAI's form, and all `texts` must reach the model."""

    def __init__(self, chance, *, cuts=True):
        self.chance = chance
        self.cuts = cuts
        self.texts = []
        self.messages = []
        kinds = ["system", "developer", "user", "user", "assistant", "calls", "calls"]
        for kind in chance.choices(kinds, k=chance.randint(1, 7)):
            self.add(kind)
        if self.messages[-1]["role"] == "assistant":  # which some servers would continue
            self.add("user")
        self.has_tools = chance.random() < 0.8

    def text(self):
        self.texts.append(f"Word{len(self.texts)}x{self.chance.randrange(10**4)}z")
        return self.texts[-1]

    def content(self):
        parts = range(self.chance.choice([0, 0, 1, 2]))
        return [{"type": "text", "text": self.text()} for _ in parts] or self.text()

    def add(self, kind):
        if kind != "calls":
            self.messages.append({"role": kind, "content": self.content()})
            return
        calls = [self.call() for _ in range(self.chance.choice([1, 1, 2]))]
        content = self.content() if self.chance.random() < 0.4 else self.chance.choice([None, ""])
        self.messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        for call in calls:
            self.messages.append(
                {"role": "tool", "tool_call_id": call["id"], "content": self.content()}
            )

    def call(self):
        is_cut = self.cuts and self.chance.random() < 0.25
        arguments = json.dumps({"path": self.text()})
        if is_cut:
            arguments = arguments[:-2]
        function = {"name": "look", "arguments": arguments}
        return {"id": f"call_{len(self.texts)}", "type": "function", "function": function}

    def as_chat(self):
        return {"messages": self.messages, "max_tokens": 1} | self.tools(TOOLS[0])

    def tools(self, tool):
        return {"tools": [tool]} if self.has_tools else {}

    def as_messages(self):
        body = {"messages": list(map(_message, self.messages)), "max_tokens": 1}
        if len(self.messages) > 1 and self.messages[0]["role"] == "system":
            body["system"] = body["messages"].pop(0)["content"]
        return body | self.tools({**FUNCTION, "input_schema": PARAMETERS})

    def as_responses(self):
        items = [item for message in self.messages for item in _items(message)]
        tool = {"type": "function", **TOOLS[0]["function"]}
        return {"input": items, "max_output_tokens": 1} | self.tools(tool)


def _message(turn):
    content = turn["content"]
    if turn["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": turn["tool_call_id"], "content": content}
        return {"role": "user", "content": [result]}
    if "tool_calls" not in turn:
        return {"role": turn["role"].replace("developer", "system"), "content": content}
    texts = [{"type": "text", "text": content}] if content and type(content) is str else content
    uses = [
        {"type": "tool_use", "id": call["id"], "name": "look"}
        | {"input": json.loads(call["function"]["arguments"])}
        for call in turn["tool_calls"]
    ]
    return {"role": "assistant", "content": [*(texts or ()), *uses]}


def _items(turn):
    content = turn["content"]
    kind = "output_text" if turn["role"] == "assistant" else "input_text"
    content = [part | {"type": kind} for part in content] if type(content) is list else content
    if turn["role"] == "tool":
        yield {"type": "function_call_output", "call_id": turn["tool_call_id"], "output": content}
    elif content:
        yield {"role": turn["role"], "content": content}
    for call in turn.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}
