"""Puts a small C library in front of a native program's own, on Linux and on macOS.

A source replaces the function `name` by defining `REPLACEMENT(name)` and then saying
`INTERPOSE(name)`. It declares `name` as `WEAK`, and reaches the real one as `ORIGINAL(name)`.
"""

import subprocess
import sys

# The library also enters programs that have no such function, such as the gateway's Python.
_FOR_MACOS = r"""
#define WEAK __attribute__((weak_import))
#define REPLACEMENT(name) replaced_##name
#define ORIGINAL(name) name
#define INTERPOSE(name) \
    __attribute__((used, section("__DATA,__interpose"))) \
    static const void *interposed_##name[2] = {(const void *) replaced_##name, (const void *) name};
"""
_FOR_LINUX = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#define WEAK
#define REPLACEMENT(name) name
#define ORIGINAL(name) ((__typeof__(&name)) dlsym(RTLD_NEXT, #name))
#define INTERPOSE(name)
"""


def preloaded(source, path):
    """Compile the source to `path`, and return the variables that make a program load it."""
    if sys.platform == "darwin":
        macros = _FOR_MACOS
        variable = "DYLD_INSERT_LIBRARIES"
        flags = ["-dynamiclib", "-undefined", "dynamic_lookup"]
    else:
        macros = _FOR_LINUX
        variable = "LD_PRELOAD"
        flags = ["-shared", "-fPIC", "-ldl"]
    compiler = ["cc", "-x", "c", "-", *flags, "-o", path]
    subprocess.run(compiler, input=macros + source, text=True, check=True, capture_output=True)
    return {variable: str(path)}
