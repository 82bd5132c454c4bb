"""Tells what kind of failure an exception in the generation thread is, and words its error."""

import re
from dataclasses import dataclass

from fixserve import ApiError
from fixserve.records import log_failure
from fixserve_patches.shared.retry import Fault, Kind

# Metal's texts are localised, so its codes are matched too.
_PATTERNS = {
    Kind.OUT_OF_MEMORY: r"malloc\]|bad_alloc|out ?of ?memory|insufficient memory"
    r"|unable to allocate|failed to create metal shared event",
    Kind.INTERRUPTED: r"innocent ?victim|victim of gpu error",
    Kind.WATCHDOG: r"impacting ?interactivity|\(0000000e:|gpu (timeout|hang)"
    r"|CallbackError(Timeout|Hang)|the launch timed out",
}
_CODES = {Kind.OUT_OF_MEMORY: "out_of_memory", Kind.CORRUPT: "invalid_model_output"}
_MESSAGES = {
    Kind.WATCHDOG: "The system stopped this request's work on the GPU, even alone and in small "
    "steps ({message}). Shorten the prompt, or close other programs that use the GPU.",
    Kind.OUT_OF_MEMORY: "The server ran out of memory on this request, even alone and in small "
    "steps ({message}). Shorten the prompt or max_tokens, or use a smaller model.",
    Kind.INTERRUPTED: "The GPU was reset again and again during this request ({message}). "
    "Close other programs that use it, and send the request again.",
    Kind.CORRUPT: "Generation stopped because {message}, twice. Try milder penalties and "
    "biases, or another quantisation of the model.",
    Kind.OTHER: "Generation failed for this request ({name}: {message}). "
    "The server log shows where. Change the request before you send it again.",
}


class BadTokenError(RuntimeError):
    """The model's output for one sequence is corrupt."""

    def __init__(self, fix_id: str, what: str, uid: int | None) -> None:
        super().__init__(f"the model produced {what}")
        self.fix_id = fix_id
        self.uid = uid


class StepsExhaustedError(RuntimeError):
    """A step of a prefill has failed at every size. The message is that of its last error."""


def kind_of(error: BaseException) -> Kind:
    """Return the kind of failure that an exception of MLX's stands for."""
    if isinstance(error, MemoryError):
        return Kind.OUT_OF_MEMORY
    for kind, pattern in _PATTERNS.items():
        if re.search(pattern, str(error), re.IGNORECASE):
            return kind
    return Kind.OTHER


def message_of(error: BaseException) -> str:
    """Return a text from which `kind_of` can tell the kind again. A `MemoryError` has none."""
    return "out of memory" if isinstance(error, MemoryError) else str(error)


@dataclass(frozen=True, kw_only=True)
class Failure(Fault):
    """Holds what is kept of an exception. Its traceback would keep the broken batch in memory."""

    # The name of the exception's class, and its message.
    name: str
    message: str
    # The fix that records the repair.
    fix_id: str
    # This is set if the exception refused the request as the client's own mistake.
    refusal: ApiError | None = None

    @classmethod
    def of(cls, error: BaseException, fix_id: str) -> "Failure":
        """Log an exception, and return its failure."""
        log_failure("generating", error)
        kind = kind_of(error)
        uid = None
        refusal = None
        if isinstance(error, BadTokenError):
            kind = Kind.CORRUPT
            uid = error.uid
            fix_id = error.fix_id
        elif isinstance(error, ApiError) and error.status < 500:
            kind = Kind.OTHER
            refusal = ApiError(str(error), status=error.status, param=error.param, code=error.code)
        return cls(
            kind,
            uid,
            is_final=isinstance(error, StepsExhaustedError),
            name=type(error).__name__,
            message=str(error),
            fix_id=fix_id,
            refusal=refusal,
        )

    @property
    def cause(self) -> str:
        """A few words for the log and the status, which never quote a prompt."""
        return self.kind.value if self.kind.is_of_the_device else self.name

    def as_api_error(self) -> ApiError:
        """Return the error for the client of a request that is given up."""
        if self.refusal is not None:
            return self.refusal
        message = _MESSAGES[self.kind].format(name=self.name, message=self.message)
        return ApiError(message, code=_CODES.get(self.kind, "generation_failed"))
