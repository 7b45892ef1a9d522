"""Compiles kernels with Numba, on first use, and keeps the machine code on disk.

Kernels are generic over plans. Those that run an aggregate are specialised once for each of its forms.
They allocate nothing and hold no lock, so threads can run them side by side.
"""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

Kernel = Callable[..., Any]

_SCALARS = {
    "int": types.int64,
    "float": types.float64,
    "int32": types.int32,
    "byte": types.uint8,
    "bool": types.boolean,
}


def compile_kernel(function: Kernel, params: str, *uses: Kernel) -> Kernel:
    """`params` lists one type per parameter: `int`, an array such as `int[]` or `int[][]`, or `int[]!` if written.

    `uses` are the plain functions that the kernel calls.
    """
    # Without Numba's runtime, handing an array to a function does not count references to it.
    return _compiled(
        partial(numba.njit, [tuple(map(_parameter, params.split()))], nogil=True, _nrt=False), function, uses
    )


def compile_callback(function: Kernel, ints: int, *uses: Kernel) -> Any:
    """A function of ints, to an int, that any kernel can `call` by its `address`, and so need not be compiled for."""
    return _compiled(partial(numba.cfunc, types.int64(*[types.int64] * ints)), function, uses)


def _compiled(decorator: Callable[..., Any], function: Kernel, uses: Sequence[Kernel]) -> Kernel:
    for used in uses:
        _make_callable(used)
    # Numba names a cache entry after the function, and watches only that function's file. Naming what it calls
    # keeps specialisations apart, and an edit to any of them, or to this file, from loading stale code.
    sources = [f"{used.__name__}:{_digest(inspect.getfile(used))}" for used in (compile_kernel, function, *uses)]
    function.__qualname__ = f"{function.__name__}_{hashlib.sha256(' '.join(sources).encode()).hexdigest()[:16]}"
    try:
        compiled: Kernel = decorator(cache=True, error_model="numpy")(function)
    except RuntimeError:  # No folder is writable, as in a locked-down container.
        compiled = decorator(error_model="numpy")(function)
    return compiled


def _parameter(text: str) -> Any:
    scalar = _SCALARS[text.rstrip("[]!")]
    return types.Array(scalar, text.count("[]"), "C", readonly="!" not in text) if "[]" in text else scalar


@cache
def _make_callable(function: Kernel) -> None:
    register_jitable(error_model="numpy")(function)


@cache
def _digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _slot(context: Any, builder: Any, signature: Any, args: Any, index: int, type_: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    address = builder.gep(data, [builder.add(args[1], context.get_constant(types.int64, index))])
    return builder.bitcast(address, context.get_value_type(type_).as_pointer())


def _load(typing_context: Any, slots: Any, at: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        items = [builder.load(_slot(context, builder, signature, args, *item)) for item in enumerate(like)]
        return context.make_tuple(builder, like, items)

    return like(slots, types.int64, like), emit


def _store(typing_context: Any, slots: Any, at: Any, state: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for index, type_ in enumerate(state):
            builder.store(builder.extract_value(args[2], index), _slot(context, builder, signature, args, index, type_))
        return context.get_dummy_value()

    return types.none(slots, types.int64, state), emit


def _move(typing_context: Any, target: Any, to: Any, source: Any, start: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = [
            builder.gep(context.make_array(signature.args[n])(context, builder, args[n]).data, [args[n + 1]])
            for n in (0, 2)
        ]
        cgutils.raw_memmove(builder, *places, args[4], 1)
        return context.get_dummy_value()

    return types.none(target, types.int64, source, types.int64, types.int64), emit


def _call(typing_context: Any, address: Any, ints: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function = builder.inttoptr(args[0], ir.FunctionType(args[0].type, [args[0].type] * len(ints)).as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, args[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(ints))), emit


def _pointer(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit


move: Kernel = intrinsic(_move)
"""`move(target, to, source, start, size)` copies `size` bytes between places in two arrays, or in one. Unchecked."""
call: Kernel = intrinsic(_call)
"""`call(address, ints)` runs a callback."""
pointer: Kernel = intrinsic(_pointer)
"""`pointer(address)` is for `numba.carray`."""
load: Kernel = intrinsic(_load)
"""`load(slots, at, like)` reads a tuple of ints and floats, typed as `like`, from an int64 array. Unchecked."""
store: Kernel = intrinsic(_store)
"""`store(slots, at, state)` writes such a tuple. Unchecked."""
