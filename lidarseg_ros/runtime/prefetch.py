"""The prefetch instruction, which numba lacks. Without it, fusion takes 1.7 times as long."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lidarseg_ros.runtime.jit import inner_kernel

_CACHE_LINE_BYTES = 64


def _define_prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
        flags = [ir.IntType(32)(flag) for flag in (0, 3, 1)]  # to read, into all caches, as data
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in (address, *flags)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], signature)
        builder.call(function, [address, *flags])

    return types.void(array, types.intp), generate_code


# In a kernel, starts to load `array[index]` of a contiguous array. Any `index` is safe.
prefetch_element: Any = intrinsic(_define_prefetch)


@inner_kernel
def prefetch_range(array: np.ndarray, start: int, count: int) -> None:
    """The CPU's own prefetcher stops at the end of each page."""
    for index in range(start, start + count, _CACHE_LINE_BYTES // array.itemsize):
        prefetch_element(array, index)
