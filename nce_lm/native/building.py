"""Compiles a program once for each kind of processor, keeps the machine code, and loads it.

numba takes as long to import as all the rest of a short command. So it only compiles, and later
commands load the result with llvmlite alone.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import CFUNCTYPE, Structure, byref, c_int, c_int32, c_int64
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numpy as np
from llvmlite import binding as llvm

from nce_lm.errors import log
from nce_lm.native.blocks import Piece, Tables
from nce_lm.native.layout import Job, Weights
from nce_lm.native.recent import Recalled, Text
from nce_lm.native.workspace import Learning, Share
from nce_lm.outputs import PRIVATE, atomic, make_folder, remove_drafts
from nce_lm.system import cache_folder, checksum_of
from nce_lm.workers import COMPILING, outlined

# Takes the `records_of` its first two arguments, and then the others.
Run = Callable[..., object]

_HERE = Path(__file__).parent
_SHARED = "lanes layout ../ngrams/packing ../ngrams/search ../ngrams/trie ../workers"
_ENTRANCE = "run"
_CHECKSUM_BYTES = 16
_kept: list[object] = []  # what the machine code lives in


class Program(NamedTuple):
    name: str
    sources: str  # the first has the function `run`
    arguments: tuple[type, ...]


SCORER = Program("scorer", "predicting reading spelling", (Weights, Job, c_int64, c_int32))
TRAINER = Program("trainer", "learning contrasting updating workspace", (Learning, Share, c_int32))
EMBEDDER = Program("vector trainer", "embedding blocks updating", (Tables, Piece, c_int32))
MEMORY = Program("memory", "recalling recent", (Text, Recalled))


class Target(NamedTuple):
    cpu: str
    features: str


def target() -> Target:
    """This processor, unless numba's own variables name another."""
    cpu = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu == "generic" else None)
    if features is None:
        features = llvm.get_host_cpu_features().flatten()
    return Target(cpu or llvm.get_host_cpu_name(), features)


@cache
def machine_code(program: Program) -> Run:
    """A call lets go of the interpreter's lock."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    loader.add_object_file(llvm.ObjectFileRef.from_data(_object_code(program)))
    loader.finalize_object()
    _kept.append(loader)
    # With no types declared, ctypes spends no time on them.
    entrance: Run = CFUNCTYPE(c_int)(loader.get_function_address(_ENTRANCE))
    return entrance


def records_of(shared: Structure, own: Structure) -> tuple[object, ...]:
    """numba's functions take two more arguments, for a result and for an exception."""
    return tuple(map(byref, (c_int64(), c_int64(), shared, own)))


def _object_code(program: Program) -> bytes:
    sources = [(_HERE / f"{x}.py").read_bytes() for x in f"{program.sources} {_SHARED}".split()]
    key = checksum_of([*sources, repr((target(), llvmlite.__version__)).encode()])
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    folders = [Path(chosen)] if chosen else [_HERE / "__pycache__", cache_folder()]
    paths = [folder / f"{program.name.split()[0]}-{key}.bin" for folder in folders]
    if code := _stored(paths):
        return code
    with COMPILING, ExitStack() as stack:
        path = next((path for path in paths if _locked(path, stack)), None)
        if code := _stored(paths):  # another process has compiled it meanwhile
            return code
        log.info(f"Compiling the {program.name} for this processor, once. It takes under a minute.")
        code = _compiled(program)
        with suppress(OSError):
            if path:
                remove_drafts(path.parent, path.name)
                with atomic(path, ()) as draft:
                    draft.write_bytes(checksum_of([code]).encode() + code)
        if not _stored(paths):
            log.warning(
                f"cannot keep the compiled {program.name} in {folders[-1]}, so it will be compiled "
                "again. Set NUMBA_CACHE_DIR to a folder that can be written to."
            )
    return code


def _stored(paths: list[Path]) -> bytes | None:
    for path in paths:
        with suppress(OSError):
            data = path.read_bytes()
            if data[:_CHECKSUM_BYTES] == checksum_of([code := data[_CHECKSUM_BYTES:]]).encode():
                return code
    return None


def _locked(path: Path, stack: ExitStack) -> bool:
    """Waits for any other process that is compiling. False if the folder is read-only."""
    from filelock import FileLock

    with suppress(OSError, NotImplementedError):
        make_folder(path.parent, PRIVATE if path.parent == cache_folder() else ())
        stack.enter_context(FileLock(path.with_suffix(".lock")))
        return os.access(path.parent, os.W_OK)
    return False


def _compiled(program: Program) -> bytes:
    import numba

    run = import_module(f"{__package__}.{program.sources.split()[0]}").run
    function: Any = outlined(tuple(numba.from_dtype(np.dtype(x)) for x in program.arguments))(run)
    (result,) = function.overloads.values()
    module = llvm.parse_assembly(result.library.get_llvm_str())
    module.get_function(result.fndesc.mangled_name).name = _ENTRANCE
    code: bytes = _machine().emit_object(module)
    return code


def _machine() -> Any:
    cpu, features = target()
    return llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=3, jit=True)
