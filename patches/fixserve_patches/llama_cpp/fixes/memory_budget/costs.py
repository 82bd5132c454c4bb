"""Works out what a loaded model and its context take of the host's memory."""

from dataclasses import dataclass

from fixserve_patches.llama_cpp.adapter.allocations import Allocations, Buffer
from fixserve_patches.llama_cpp.adapter.devices import Device, Place, holder_of

_FLOAT_BYTES = 4
# This many activations of one layer are alive together, in units of the model's width.
_ACTIVATIONS = 16
# This is the same in units of the width of all attention heads, which may be larger.
_ATTENTION_ACTIVATIONS = 6
_WEIGHTS = ("model", "LoRA")
_WORKSPACE = ("compute", "output")


@dataclass(frozen=True)
class Shape:
    """The sizes of a model, and the settings that its costs depend on.

    `tensor_bytes` covers all parts of a split GGUF. `projector_bytes` is the file that reads
    images, which is loaded with the first request.
    """

    tensor_bytes: int
    vocabulary: int
    width: int
    heads: int
    head_width: int
    keeps_all_logits: bool
    has_flash_attention: bool
    projector_bytes: int = 0


class Costs:
    """Counts the buffers in the host's memory, which on Apple silicon include the GPU's."""

    def __init__(self, shape: Shape, allocations: Allocations, devices: list[Device]) -> None:
        self._shape = shape
        self._buffers = allocations.buffers
        self._holders = {each: holder_of(each.name, devices) for each in self._buffers}
        self.row_bytes = allocations.row_bytes
        self.logits_bytes = shape.vocabulary * _FLOAT_BYTES
        self.recurrent_bytes = sum(each.nbytes for each in self._buffers if each.purpose == "RS")
        self.weights = self._weights()
        self.context = self._context()

    @property
    def working_set(self) -> int | None:
        """Metal's recommended working set, if it holds any of the weights."""
        holders = [self._holders[each] for each in self._buffers if each.purpose == "model"]
        working_sets = [gpu.working_set for gpu in holders if gpu and gpu.working_set]
        return max(working_sets, default=None)

    def state(self, tokens: int) -> int:
        """Return the size of a copy of the context, which is in host memory even from a GPU."""
        return int(self.recurrent_bytes + self.row_bytes * tokens)

    def taken(self, tokens: int, step: int) -> int:
        """Return all that is in use once that many tokens were read in steps of that size."""
        scores = self.logits_bytes * tokens if self._shape.keeps_all_logits else 0
        return self.weights + self.context + scores + self._workspace(tokens, min(step, tokens))

    def _place(self, buffer: Buffer) -> Place:
        holder = self._holders[buffer]
        return holder.place if holder else Place.HOST

    def _weights(self) -> int:
        """Return what the weights take of the host's memory, whether mapped or copied."""
        weights = [each for each in self._buffers if each.purpose in _WEIGHTS]
        mapped = [each for each in weights if each.name.endswith("_Mapped")]
        copied = [each for each in weights if each not in mapped]
        # A mapped buffer spans its first tensor to its last, so it may cover those of others.
        copied_tensors = _total([each for each in copied if each.purpose == "model"])
        uncopied = self._shape.tensor_bytes - copied_tensors
        in_use = min(_total(self._in_host_memory(mapped)), max(uncopied, 0))
        wired = _total([each for each in mapped if self._place(each) is Place.WIRED])
        is_offloaded = self._in_host_memory(weights) != weights
        projector = 0 if is_offloaded else self._shape.projector_bytes
        return _total(self._in_host_memory(copied)) + max(in_use, wired) + projector

    def _context(self) -> int:
        """Return what is all there from the start: the KV cache, and a GPU's wired workspace."""
        total = 0
        for buffer in self._in_host_memory(self._buffers):
            grows_with_use = buffer.purpose in _WORKSPACE and self._place(buffer) is not Place.WIRED
            if buffer.purpose not in _WEIGHTS and not grows_with_use:
                total += buffer.nbytes
        return total

    def _workspace(self, tokens: int, step: int) -> int:
        """Return the part of the CPU's buffers that a step uses. They are reserved for the most."""
        shape = self._shape
        compute = [each for each in self._buffers if each.purpose == "compute"]
        reserved = _total([each for each in compute if self._place(each) is Place.HOST])
        # Each head scores each pair of tokens, and there is one mask of that size.
        score_tables = 1 if shape.has_flash_attention else shape.heads + 1
        of_attention = _ATTENTION_ACTIVATIONS * shape.heads * shape.head_width
        activations = max(_ACTIVATIONS * shape.width, of_attention)
        layer = step * (score_tables * tokens + activations) * _FLOAT_BYTES
        logits = self.logits_bytes * (step if shape.keeps_all_logits else 1)
        # The logits are computed in that buffer, and then copied to the output buffer.
        return min(layer + logits, reserved) + logits

    def _in_host_memory(self, buffers: list[Buffer]) -> list[Buffer]:
        return [each for each in buffers if self._place(each) is not Place.ELSEWHERE]


def _total(buffers: list[Buffer]) -> int:
    return sum(each.nbytes for each in buffers)
