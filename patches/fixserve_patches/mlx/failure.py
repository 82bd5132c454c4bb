"""What is kept of an exception in the generation thread."""

from typing import NamedTuple

from fixserve import ApiError
from fixserve.records import log_failure
from fixserve_patches.mlx.recovery import Kind, Recovery, kind_of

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


class Failure(NamedTuple):
    """Holds no traceback, whose frames would keep the broken batch in memory.

    `name` is that of the exception's class. One that `is_final` has had every cure already.
    """

    name: str
    message: str
    kind: Kind
    fix_id: str
    uid: int | None = None
    refusal: ApiError | None = None
    is_final: bool = False

    @classmethod
    def of(cls, error: BaseException, fix_id: str) -> "Failure":
        name = type(error).__name__
        log_failure("generating", error)
        if isinstance(error, BadTokenError):
            return cls(name, str(error), Kind.CORRUPT, error.fix_id, error.uid)
        if isinstance(error, ApiError) and error.status < 500:
            copy = ApiError(str(error), status=error.status, param=error.param, code=error.code)
            return cls(name, str(error), Kind.OTHER, fix_id, refusal=copy)
        is_final = isinstance(error, StepsExhaustedError)
        return cls(name, str(error), kind_of(error), fix_id, is_final=is_final)

    @property
    def cause(self) -> str:
        """A few words for the log and the status, which never quote a prompt."""
        return self.kind.value if self.kind.is_of_the_device else self.name

    def allows_retry(self, recovery: Recovery, usual_step: int, delivered: int) -> bool:
        """Plan the next attempt of a request that has failed alone, if it is to have one."""
        step = recovery.step or usual_step
        return not self.is_final and recovery.goes_on_after(self.kind, step, delivered)

    def as_api_error(self) -> ApiError:
        if self.refusal is not None:
            return self.refusal
        message = _MESSAGES[self.kind].format(name=self.name, message=self.message)
        return ApiError(message, code=_CODES.get(self.kind, "generation_failed"))
