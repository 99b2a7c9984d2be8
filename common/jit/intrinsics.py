"""LLVM intrinsics and casts for compiled code.

numba calls an `@intrinsic` with the typing context and the argument types, and expects a signature and a code
generator in return. Compiled callers omit the typing context.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

# numba promotes the sum of an int64 and a uint64 to float64, so integer arithmetic is kept signed.
to_int64 = cast(Callable[[Any], int], np.int64)

_PREFETCH_HINTS = (0, 3, 1)  # for llvm.prefetch: read access, highest temporal locality, data cache


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_typing_context: Any, array: Any, index: Any, offset: Any) -> Any:
    """`prefetch(array, index, offset)` prefetches the byte at `offset` in `array[index]`. It never faults."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array_struct = context.make_array(array)(context, builder, arguments[0])
        index_value = context.cast(builder, arguments[1], signature.args[1], numba.intp)
        offset_value = context.cast(builder, arguments[2], signature.args[2], numba.intp)
        byte_offset = builder.add(builder.mul(index_value, array_struct.itemsize), offset_value)
        address = cgutils.pointer_add(builder, array_struct.data, byte_offset, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, _PREFETCH_HINTS)])

    return numba.void(array, index, offset), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def select_branchless(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """`select_branchless(condition, if_true, if_false)` is a conditional move, for an unpredictable `condition`."""
    result_type = numba.types.unliteral(typing_context.unify_types(if_true, if_false))

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        # Empty inline assembly makes the condition opaque. Otherwise LLVM would branch on its subexpressions.
        int32 = cgutils.int32_t
        opaque = builder.asm(ir.FunctionType(int32, [int32]), "", "=r,0", [builder.zext(arguments[0], int32)], False)
        result = builder.select(cgutils.is_true(builder, opaque), *arguments[1:])
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    return result_type(numba.boolean, result_type, result_type), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def popcount(_typing_context: Any, word: Any) -> Any:
    """`popcount(word)` is the number of set bits in a 64-bit integer."""
    return numba.int64(word), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])
