"""Eight floats as one value in Numba code, which LLVM maps to the processor's vector registers.

Numba does not vectorise loops as short as a splat is wide. The operators +, -, * and / take such values, and numbers
beside them. Loads and stores are not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from accel_train.recipes.splat.cpu.threads import inlined

LANES = 8
FLOATS, INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(Lanes)
class LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def _shuffled(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(INTEGERS, order))


def _spread(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, Lanes):
        return value
    number = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(ir.Constant(FLOATS, ir.Undefined), number, ir.IntType(32)(0))
    return _shuffled(builder, first, first, [0] * LANES)


def _typed(emit: Callable[..., Any], *kinds: Any, result: Any = None) -> tuple[Any, Any]:
    """What an intrinsic returns, for code that `emit` writes from a builder and the arguments as vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(_spread(context, builder, *pair) for pair in zip(values, kinds, strict=True)))

    return (result or Lanes())(*kinds), generate


def _define(function: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return _typed(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)), left, right)

    @overload(function)
    def for_lanes(left, right):  # type: ignore[no-untyped-def]  # Numba wants the signature of the lambda
        return (lambda left, right: apply(left, right)) if Lanes() in (left, right) else None


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)


@intrinsic
def spread(_: Any, number: Any) -> Any:
    """The number in every lane."""
    return _typed(lambda builder, vector: vector, number)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return _typed(lambda builder: ir.Constant(FLOATS, [float(lane) for lane in range(LANES)]))


@intrinsic
def if_above(_: Any, value: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where `value > limit`, and `otherwise` in the others."""

    def emit(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, b), c, d)

    return _typed(emit, value, limit, then, otherwise)


@intrinsic
def is_any_above(_: Any, value: Any, limit: Any) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", a, b), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return _typed(emit, value, limit, result=types.boolean)


def _call(builder: Any, name: str, vector: Any) -> Any:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(FLOATS, [FLOATS]), f"llvm.{name}.v8f32")
    return builder.call(function, [vector])


@intrinsic
def absolute(_: Any, value: Any) -> Any:
    return _typed(lambda builder, vector: _call(builder, "fabs", vector), value)


@intrinsic
def _times_power_of_two(_: Any, value: Any, rounded: Any) -> Any:
    """The whole exponent stands in the lowest bits of `rounded`."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        exponent = builder.shl(builder.bitcast(b, INTEGERS), ir.Constant(INTEGERS, [23] * LANES))
        return builder.bitcast(builder.add(builder.bitcast(a, INTEGERS), exponent), FLOATS)

    return _typed(emit, value, rounded)


@inlined
def exp2(power: Any) -> Any:
    """2 to a power from -120 to 120, within 4 parts in a million."""
    rounded = power + 12582912.0  # 1.5 × 2²³ leaves no bits for a fraction
    rest = power - (rounded - 12582912.0)
    near_one = 1 + rest * (0.6931242 + rest * (0.2402210 + rest * (0.05590642 + rest * 0.009676036)))
    return _times_power_of_two(near_one, rounded)


@intrinsic
def sums(_: Any, vectors: Any) -> Any:
    """The sums of eight vectors, each in one lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        level = cgutils.unpack_tuple(builder, values[0])
        within_halves, across_halves = ([0, 2, 8, 10, 4, 6, 12, 14], 1), ([0, 1, 2, 3, 8, 9, 10, 11], 4)
        for order, offset in (within_halves, within_halves, across_halves):
            level = [
                builder.fadd(_shuffled(builder, a, b, order), _shuffled(builder, a, b, [n + offset for n in order]))
                for a, b in zip(level[::2], level[1::2], strict=True)
            ]
        return level[0]

    return Lanes()(vectors), generate


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), FLOATS.as_pointer())


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Eight values of a contiguous float32 array, from this offset in its memory."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return Lanes()(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, signature, values), align=4)
        return context.get_dummy_value()

    return types.void(array, types.intp, vector), generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Have the cache fetch what `load` will soon be asked for."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, number = (
            builder.bitcast(_address(context, builder, signature, values), cgutils.voidptr_t),
            ir.IntType(32),
        )
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [address, *map(number, (0, 3, 1))]
        )
        return context.get_dummy_value()

    return types.void(array, types.intp), generate
