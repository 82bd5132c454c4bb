"""What is kept of an exception in the generation thread."""

import re
from typing import NamedTuple

from fixserve import ApiError
from fixserve.events import log_failure

_OUT_OF_MEMORY = r"(?i)malloc\]|bad_alloc|out ?of ?memory|insufficient memory|unable to allocate"
_MESSAGES = {
    "out_of_memory": "The server ran out of memory on this request, even alone and in small steps "
    "({message}). Shorten the prompt or max_tokens, or use a smaller model.",
    "invalid_model_output": "Generation stopped because {message}, twice. Try milder penalties and "
    "biases, or another quantisation of the model.",
    "generation_failed": "Generation failed for this request ({kind}: {message}). "
    "The server log shows where. Change the request before you send it again.",
}


class BadTokenError(RuntimeError):
    """The model's output for one sequence is corrupt."""

    def __init__(self, fix_id: str, what: str, uid: int | None) -> None:
        super().__init__(f"the model produced {what}")
        self.fix_id = fix_id
        self.uid = uid


class Failure(NamedTuple):
    """Holds no traceback, whose frames would keep the broken batch in memory."""

    kind: str
    message: str
    out_of_memory: bool
    corrupt: bool
    uid: int | None
    fix_id: str
    refusal: ApiError | None = None

    @classmethod
    def of(cls, error: BaseException, fix_id: str) -> "Failure":
        kind = type(error).__name__
        log_failure("generating", error)
        if isinstance(error, BadTokenError):
            return cls(kind, str(error), False, True, error.uid, error.fix_id)
        if isinstance(error, ApiError) and error.status < 500:
            copy = ApiError(str(error), status=error.status, param=error.param, code=error.code)
            return cls(kind, str(error), False, False, None, fix_id, copy)
        memory = isinstance(error, MemoryError) or bool(re.search(_OUT_OF_MEMORY, str(error)))
        return cls(kind, str(error), memory, False, None, fix_id)

    def as_api_error(self) -> ApiError:
        if self.refusal is not None:
            return self.refusal
        code = "invalid_model_output" if self.corrupt else "generation_failed"
        code = "out_of_memory" if self.out_of_memory else code
        return ApiError(_MESSAGES[code].format(kind=self.kind, message=self.message), code=code)
