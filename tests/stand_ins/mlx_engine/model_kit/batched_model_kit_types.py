from dataclasses import dataclass


@dataclass
class BatchedGenerationResponse:
    token: int
    token_logprob: float


class RequestCancelled(Exception):  # noqa: N818
    pass


class CancelGenerationRequest:
    pass
