"""Simulates GPUs and small machines inside llama-cpp-python's real server."""

import ctypes
import os
from importlib import import_module

_GPU = 1
_INTEGRATED_GPU = 2


def small_host(host_bytes):
    """Make the machine seem to have only this much memory."""
    usual = os.sysconf
    pages = host_bytes // usual("SC_PAGE_SIZE")
    os.sysconf = lambda name: pages if name == "SC_PHYS_PAGES" else usual(name)


def cpu_poses_as(back_end, device_bytes, host_bytes):
    """Change what ggml says of its CPU device, so that all buffers seem to lie on a GPU."""
    small_host(host_bytes)
    import_module("llama_cpp")  # which brings the fixes
    devices = import_module("fixserve_patches.llama_cpp.adapter.devices")
    usual = devices.ask
    kind = _INTEGRATED_GPU if back_end == "Vulkan" else _GPU
    answers = {
        "ggml_backend_buft_is_host": False,
        "ggml_backend_dev_type": kind,
        "ggml_backend_reg_name": back_end.encode(),
    }

    def ask(function, *arguments):
        real = usual(function, *arguments)
        if function == "ggml_backend_dev_memory":
            arguments[2]._obj.value = device_bytes
        return answers.get(function, real)

    devices.ask = ask


def with_rpc_worker(endpoint, host_bytes):
    """Register a real RPC device, which has memory of its own as a discrete GPU does."""
    small_host(host_bytes)
    library = import_module("llama_cpp.llama_cpp")._lib
    add = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
    register = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    back_end = add(("ggml_backend_rpc_add_server", library))(endpoint.encode())
    register(("ggml_backend_register", library))(back_end)


def tell_at_each_step(path):
    """Write the size of each decoded batch to a file, with the room that the disk cache has."""
    context = import_module("llama_cpp._internals").LlamaContext
    write_queue = import_module("fixserve_patches.shared.disk.process").DISK.write_queue
    usual = context.decode

    def decode(self, batch):
        with open(path, "a") as file:
            print(batch.n_tokens(), write_queue.room, file=file)
        return usual(self, batch)

    context.decode = decode


def split_gguf(source, first_part):
    """Write a model in parts of ten tensors. It runs where the gguf package is."""
    import gguf

    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(first_part, architecture, split_max_tensors=10)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            inner = field.types[-1] if len(field.types) > 1 else None
            writer.add_key_value(name, field.contents(), field.types[0], inner)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
