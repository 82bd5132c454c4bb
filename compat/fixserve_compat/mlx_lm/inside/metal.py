"""Simulates Metal's failures inside a real server or app, on any model that it loads.

As on a Mac, the error surfaces only when the step is evaluated, and whatever had not been
evaluated by then holds garbage. A `Plan` in the server's folder says which steps fail.
"""

import json
from dataclasses import asdict, dataclass
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

_PLAN = "metal-plan.json"
_STEPS = "metal-steps.jsonl"


def _of_a_command_buffer(words: str, code: int, name: str) -> str:
    reason = f"{words} ({code:08x}:kIOGPUCommandBufferCallbackError{name})"
    return f"[METAL] Command buffer execution failed: {reason}."


WATCHDOG = _of_a_command_buffer("Impacting Interactivity", 14, "ImpactingInteractivity")
TIMEOUT = _of_a_command_buffer("Caused GPU Timeout Error", 2, "Timeout")
HANG = _of_a_command_buffer("Caused GPU Hang Error", 3, "Hang")
NO_MEMORY = _of_a_command_buffer("Insufficient Memory", 8, "OutOfMemory")
VICTIM = _of_a_command_buffer("Discarded (victim of GPU error/recovery)", 5, "InnocentVictim")
IGNORED = _of_a_command_buffer(
    "Ignored (for causing prior/excessive GPU errors)", 4, "SubmissionsIgnored"
)
PAGE_FAULT = _of_a_command_buffer("Caused GPU Address Fault Error", 11, "PageFault")
TOO_LARGE = (
    "[metal::malloc] Attempting to allocate 34359738368 bytes which is greater than the maximum "
    "allowed buffer size of 17179869184 bytes."
)
NO_BUFFER = "[malloc] Unable to allocate 4294967296 bytes."
RESOURCE_LIMIT = "[metal::malloc] Resource limit (499000) exceeded."


@dataclass
class Plan:
    """Says which steps of the model fail, and how.

    Steps of over `largest` tokens fail with `error` if they end `beyond` that position. That
    happens `times` times. With no error, such a step silently gives NaN. Without `spoils`, it
    leaves the earlier rows as they were, as a step that writes in place does.
    """

    error: str
    largest: int = 0
    beyond: int = 0
    times: int = 1000
    spoils: bool = True

    def write(self, folder: Path) -> None:
        """Put the plan into force, and start a new list of steps."""
        (folder / _PLAN).write_text(json.dumps(asdict(self)))
        (folder / _STEPS).write_text("")


class Step(NamedTuple):
    position: int
    tokens: int
    has_failed: bool


def steps_in(folder: Path) -> list[Step]:
    """Return the calls of the model since the latest plan."""
    return [Step(*json.loads(line)) for line in (folder / _STEPS).read_text().splitlines()]


def _arrays(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [array for item in value for array in _arrays(item)]
    return [value] if type(value).__module__ == "mlx.core" else []


def _held_by(layers: list[Any]) -> list[Any]:
    return _arrays([list(vars(layer).values()) for layer in layers])


class _Device:
    """Holds a failed step's error back until its arrays are evaluated."""

    def __init__(self, folder: str) -> None:
        self._mx: Any = import_module("mlx.core")
        self._folder = Path(folder)
        self._error = ""
        self._unwritten: list[Any] = []
        self._failing: list[Any] = []

    def forward(self, run: Any, inputs: Any, cache: list[Any] | None) -> Any:
        if not cache or not (self._folder / _PLAN).exists():
            return run()
        plan = Plan(**json.loads((self._folder / _PLAN).read_text()))
        offsets = [self._mx.array(getattr(layer, "offset", 0)) for layer in cache]
        position = max(int(offset.max().item()) for offset in offsets)
        count = inputs.shape[1]
        fails = count > plan.largest and position + count > plan.beyond
        if fails:
            failures = [step for step in steps_in(self._folder) if step.has_failed]
            fails = len(failures) < plan.times
        with (self._folder / _STEPS).open("a") as steps:
            print(json.dumps([position, count, fails]), file=steps)
        output = run()
        if fails:
            self._error = plan.error
            self._unwritten = _held_by(cache) if plan.spoils else []
            self._failing = _held_by(cache[len(cache) // 2 :])
            if not plan.error:
                self._spoil()
        return output

    def evaluate(self, evaluate: Any, *wanted: Any) -> None:
        """Evaluate arrays, or raise the pending error.

        The error is in the second half of the layers, so the first half can be evaluated.
        """
        asked = set(map(id, _arrays(wanted)))
        sound = set(map(id, self._unwritten)) - set(map(id, self._failing))
        is_before_the_error = bool(asked) and asked <= sound
        if self._error and not is_before_the_error:
            error = self._error
            self._spoil()
            raise RuntimeError(error)
        self._unwritten = [array for array in self._unwritten if id(array) not in asked]
        evaluate(*wanted)

    def read(self, read: Any, *arguments: Any) -> Any:
        """Wait for the device in another way than by `eval`."""
        self.evaluate(lambda: None)
        return read(*arguments)

    def _spoil(self) -> None:
        for array in self._unwritten:
            if self._mx.issubdtype(array.dtype, self._mx.floating):
                array[:] = self._mx.nan
        self._error = ""
        self._unwritten = []
        self._failing = []


def inject(folder: str = ".") -> None:
    """Put the simulated device under MLX, for each model that is loaded from now on."""
    mx: Any = import_module("mlx.core")
    module: Any = import_module("mlx.nn").Module
    device = _Device(folder)
    load_weights = module.load_weights
    evaluate = mx.eval
    hooked = set[Any]()

    def hook(kind: Any) -> None:
        forward = kind.__call__

        @wraps(forward)
        def faulty(self: Any, inputs: Any, *args: Any, **options: Any) -> Any:
            cache = options.get("cache", args[0] if args else None)
            return device.forward(lambda: forward(self, inputs, *args, **options), inputs, cache)

        kind.__call__ = faulty
        hooked.add(kind)

    def load(self: Any, *args: Any, **options: Any) -> Any:
        kind = type(getattr(self, "language_model", self))
        if kind not in hooked:
            hook(kind)
        return load_weights(self, *args, **options)

    module.load_weights = load
    mx.eval = lambda *wanted: device.evaluate(evaluate, *wanted)
    tolist = mx.array.tolist
    item = mx.array.item
    mx.array.tolist = lambda array: device.read(tolist, array)
    mx.array.item = lambda array: device.read(item, array)
    mx.synchronize = partial(device.read, mx.synchronize)
