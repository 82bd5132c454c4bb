"""What is kept of an exception in the generation thread."""

import re
from dataclasses import dataclass

from fixserve import ApiError
from fixserve.events import log_failure

_OUT_OF_MEMORY = re.compile(
    r"malloc\]|bad_alloc|out ?of ?memory|insufficient memory|unable to allocate", re.IGNORECASE
)


class BadTokenError(RuntimeError):
    """The model's output for one sequence is corrupt."""

    def __init__(self, fix_id: str, what: str, uid: int | None) -> None:
        super().__init__(f"the model produced {what}")
        self.fix_id = fix_id
        self.uid = uid


@dataclass(frozen=True)
class Failure:
    """Holds no traceback, whose frames would keep the broken batch in memory."""

    kind: str
    message: str
    out_of_memory: bool
    corrupt: bool
    uid: int | None
    fix_id: str

    @classmethod
    def of(cls, error: BaseException, fix_id: str) -> "Failure":
        kind = type(error).__name__
        log_failure("generating", error)
        if isinstance(error, BadTokenError):
            return cls(kind, str(error), False, True, error.uid, error.fix_id)
        memory = isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
        return cls(kind, str(error), memory, False, None, fix_id)

    def as_api_error(self) -> ApiError:
        if self.out_of_memory:
            message = (
                "The server ran out of memory on this request, even alone and in small steps "
                f"({self.message}). Shorten the prompt or max_tokens, or use a smaller model."
            )
            return ApiError(message, code="out_of_memory")
        if self.corrupt:
            message = (
                f"Generation stopped because {self.message}, twice. Try milder penalties and "
                "biases, or another quantisation of the model."
            )
            return ApiError(message, code="invalid_model_output")
        message = (
            f"Generation failed for this request ({self.kind}: {self.message}). "
            "The server log shows where. Change the request before you send it again."
        )
        return ApiError(message, code="generation_failed")
