from dataclasses import dataclass


@dataclass
class Request:
    prompt_token_ids: list
    presence_penalty: float
