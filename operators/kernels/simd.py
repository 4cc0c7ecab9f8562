"""Quads: four floats in one vector register, so that one instruction serves a pixel's I, Q and U.

LLVM does not find this use of the lanes by itself, because the pixel is chosen by a look-up.
Positions count quads from the start of a contiguous array and are not checked.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

# An intrinsic is called without its first argument, which type checkers cannot know.
intrinsic: Any = extending.intrinsic

LANES = 4
_INT32 = ir.IntType(32)


class Quad(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Quad({dtype})")


@register_model(Quad)
class _QuadModel(models.PrimitiveModel):
    def __init__(self, manager: Any, quad: Quad) -> None:
        lane = manager.lookup(quad.dtype).get_value_type()
        super().__init__(manager, quad, ir.VectorType(lane, LANES))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, position_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    position = context.cast(builder, arguments[1], position_type, types.intp)
    vector = ir.VectorType(context.get_value_type(array_type.dtype), LANES)
    return builder.gep(builder.bitcast(array.data, vector.as_pointer()), [position])


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, LANES), order))


@intrinsic
def load(_: Any, array: Any, position: Any) -> Any:
    """The quad at `position` of `array`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return Quad(array.dtype)(array, position), emit


@intrinsic
def store(_: Any, array: Any, position: Any, quad: Any) -> Any:
    """Write `quad` at `position` of `array`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, position, Quad(array.dtype)), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """`value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        empty = ir.Constant(context.get_value_type(signature.return_type), None)
        return _shuffle(
            builder, builder.insert_element(empty, arguments[0], _INT32(0)), [0] * LANES
        )

    return Quad(value)(value), emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a b + c, lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.fmul(arguments[0], arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return a(a, a, a), emit


@intrinsic
def lane_sum(_: Any, quad: Any) -> Any:
    """The sum of the four lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = builder.fadd(arguments[0], _shuffle(builder, arguments[0], [2, 3, 0, 1]))
        total = builder.fadd(pairs, _shuffle(builder, pairs, [1, 0, 3, 2]))
        return builder.extract_element(total, _INT32(0))

    return quad.dtype(quad), emit


@intrinsic
def use_widest_vectors(_: Any) -> Any:
    """Let the calling kernel's loops use 512-bit registers, which LLVM avoids by default."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), emit


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Ask for the quad at `position` of `array` to be cached. Any position is harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(
            _address(context, builder, signature, arguments), cgutils.voidptr_t
        )
        prototype = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        request = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(request, [address, _INT32(0), _INT32(2), _INT32(1)])

    return types.void(array, position), emit
