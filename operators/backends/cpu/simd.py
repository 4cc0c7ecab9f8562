"""Quads: four floats in one vector register, so that one instruction serves a pixel's I, Q and U.

LLVM does not find this use of the lanes by itself, because the pixel is chosen by a look-up.
A wide vector has one lane for each of sixteen skies, samples or entries instead.
Positions count vectors from the start of a contiguous array and are not checked.
"""

from operator import add, mul, sub, truediv
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, register_model

# An intrinsic is called without its first argument, which type checkers cannot know.
intrinsic: Any = extending.intrinsic

LANES = 4
BATCH_LANES = 16
HAS_AVX512 = "+avx512f" in (config.CPU_FEATURES or get_host_cpu_features())  # type: ignore[attr-defined]
_INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: types.Float, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, lanes: int = LANES) -> Any:
    array_type, position_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    position = context.cast(builder, arguments[1], position_type, types.intp)
    vector = ir.VectorType(context.get_value_type(array_type.dtype), lanes)
    return builder.gep(builder.bitcast(array.data, vector.as_pointer()), [position])


def _shuffle(builder: Any, vector: Any, order: list[int], second: Any = None) -> Any:
    """The lanes listed in `order`, among those of `vector` followed by those of `second`."""
    mask = ir.Constant(ir.VectorType(_INT32, len(order)), order)
    return builder.shuffle_vector(vector, vector if second is None else second, mask)


def _vectors_of(lanes: int) -> tuple[Any, Any]:
    @intrinsic
    def load(_: Any, array: Any, position: Any) -> Any:
        """The vector at `position` of `array`."""

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(_address(context, builder, signature, arguments, lanes), align=4)

        return Vector(array.dtype, lanes)(array, position), emit

    @intrinsic
    def splat(_: Any, value: Any) -> Any:
        """`value` in every lane."""

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            empty = ir.Constant(context.get_value_type(signature.return_type), None)
            first = builder.insert_element(empty, arguments[0], _INT32(0))
            return _shuffle(builder, first, [0] * lanes)

        return Vector(value, lanes)(value), emit

    return load, splat


load, splat = _vectors_of(LANES)
load_pair, splat_pair = _vectors_of(2 * LANES)
load_wide, splat_wide = _vectors_of(BATCH_LANES)


@intrinsic
def join(_: Any, low: Any, high: Any) -> Any:
    """Two quads as one vector."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _shuffle(builder, arguments[0], list(range(2 * LANES)), arguments[1])

    return Vector(low.dtype, 2 * LANES)(low, low), emit


@intrinsic
def spread_lanes(_: Any, quad: Any) -> Any:
    """Three quads, each filled with one of the first three lanes."""
    result = types.UniTuple(quad, 3)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        spread = [_shuffle(builder, arguments[0], [lane] * LANES) for lane in range(3)]
        return context.make_tuple(builder, result, spread)

    return result(quad), emit


@intrinsic
def store(_: Any, array: Any, position: Any, vector: Any) -> Any:
    """Write `vector` at `position` of `array`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, vector.lanes)
        builder.store(arguments[2], address, align=4)

    return types.void(array, position, Vector(array.dtype, vector.lanes)), emit


def _element(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    single = _address(context, builder, signature, arguments, 1)
    return builder.bitcast(
        single, ir.VectorType(single.type.pointee.element, BATCH_LANES).as_pointer()
    )


@intrinsic
def load_from(_: Any, array: Any, start: Any) -> Any:
    """The wide vector that begins at the element `start`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_element(context, builder, signature, arguments), align=4)

    return Vector(array.dtype, BATCH_LANES)(array, start), emit


@intrinsic
def store_from(_: Any, array: Any, start: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _element(context, builder, signature, arguments), align=4)

    return types.void(array, start, Vector(array.dtype, BATCH_LANES)), emit


@intrinsic
def store_quads(_: Any, array: Any, position: Any, a: Any, b: Any, c: Any) -> Any:
    """Write lane k of three wide vectors as the quad (a, b, c, c) at `position` + k.

    Each group of four lanes is transposed where it is, and its quads are stored one by one.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (a, b, c), starts = arguments[2:], range(0, BATCH_LANES, LANES)

        def pick(x: Any, y: Any, *lanes: int) -> Any:
            """In every group, these `lanes` among x's (0 to 3) and y's (4 to 7)."""
            within = [k % LANES + k // LANES * BATCH_LANES for k in lanes]
            return _shuffle(builder, x, [start + k for start in starts for k in within], y)

        low, high = pick(a, b, 0, 4, 1, 5), pick(a, b, 2, 6, 3, 7)
        turned = [pick(low, c, 0, 1, 4, 4), pick(low, c, 2, 3, 5, 5)]
        turned += [pick(high, c, 0, 1, 6, 6), pick(high, c, 2, 3, 7, 7)]
        first = _address(context, builder, signature, arguments)
        for start in starts:
            for k, vector in enumerate(turned):
                quad = _shuffle(builder, vector, list(range(start, start + LANES)))
                builder.store(quad, builder.gep(first, [_INT32(start + k)]), align=4)

    return types.void(array, position, a, a, a), emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a b + c, lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.fmul(arguments[0], arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return a(a, a, a), emit


def _define(symbol: Any, instruction: str) -> None:
    """Let `symbol` act lane by lane on two vectors, or a wide one and a number of its type."""

    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return a(a, a), emit

    options: Any = {"forceinline": True, "_nrt": False}

    @extending.overload(symbol, strict=False, jit_options=options)
    def choose(a: Any, b: Any) -> Any:
        if isinstance(a, Vector):
            return (lambda a, b: apply(a, b)) if a == b else lambda a, b: apply(a, splat_wide(b))
        return (lambda a, b: apply(splat_wide(a), b)) if isinstance(b, Vector) else None


for _pair in {add: "fadd", sub: "fsub", mul: "fmul", truediv: "fdiv"}.items():
    _define(*_pair)


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    """The sum of all the lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, step = arguments[0], vector.lanes
        while step := step // 2:
            partners = _shuffle(builder, total, [lane ^ step for lane in range(vector.lanes)])
            total = builder.fadd(total, partners)
        return builder.extract_element(total, _INT32(0))

    return vector.dtype(vector), emit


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
