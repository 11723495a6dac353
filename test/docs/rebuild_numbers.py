"""The primitives and random values of docs/numerics.md. No result depends on libm.

There are no infinities or NaNs here: a result that is too large raises OverflowError.
"""

import math
import operator
import struct
from decimal import Decimal, getcontext
from fractions import Fraction

getcontext().prec = 60  # Far more than any f32 argument needs to decide its rounding.
PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494")
# Significant bits, and the exponents of the smallest subnormal and of the first overflow.
FORMATS = {"f32": (24, -149, 128), "bf16": (8, -133, 128), "f16": (11, -24, 16)}


def rounded(x, dtype="f32"):
    """A float, Fraction or Decimal, rounded once: to nearest, ties to even."""
    if dtype == "f32" and isinstance(x, float):  # The common case, for speed.
        return F32(*struct.unpack("<f", struct.pack("<f", x)))
    bits, lowest, limit = FORMATS[dtype]
    ulp = max(math.frexp(x)[1] - bits, lowest)
    ulps = math.ldexp(x, -ulp) if isinstance(x, float) else Fraction(x) / Fraction(2) ** ulp
    y = math.copysign(math.ldexp(round(ulps), ulp), x)
    if abs(y) >= 2.0**limit:
        raise OverflowError(dtype)
    return F32(y)


def primitive(function):
    # Going through f64 is harmless for + − × ÷ and sqrt, since it has over twice the bits of f32.
    def widen(x):
        return float(x if isinstance(x, F32) else rounded(float(x)))

    return lambda *operands: rounded(function(*map(widen, operands)))


class F32(float):
    """Each operator is one f32 primitive. A plain number is a constant, and is rounded first."""

    __add__ = __radd__ = primitive(operator.add)
    __mul__ = __rmul__ = primitive(operator.mul)
    __sub__, __rsub__ = primitive(operator.sub), primitive(lambda a, b: b - a)
    __truediv__, __rtruediv__ = primitive(operator.truediv), primitive(lambda a, b: b / a)
    __neg__ = primitive(operator.neg)


def exact(terms):
    """The unrounded sum of terms, each a tuple of one or two f32s. Such a product fits an f64."""
    return Fraction(sum(int(math.prod(map(float, t)) * 2.0**298) for t in terms), 2**298)


def dot(*factors):
    """The page's Σ, of one list or of the products of two."""
    return rounded(exact(zip(*factors, strict=True)))


def mean(*factors):
    return rounded(exact(zip(*factors, strict=True)) / len(factors[0]))


def norm(values):
    squares = exact((x, x) for x in values)
    return rounded((Decimal(squares.numerator) / squares.denominator).sqrt())


def series(term, ratio):
    total, n = term, 1
    while abs(term) > abs(total).scaleb(-60):
        term *= ratio(n)
        total, n = total + term, n + 1
    return total


def elementary(function):
    return lambda x: rounded(function(Decimal(x)))


def periodic(function):
    return elementary(lambda x: function(x % (2 * PI)))


sqrt, exp, log = primitive(math.sqrt), elementary(Decimal.exp), elementary(Decimal.ln)
tanh = elementary(lambda x: 1 - 2 / ((2 * x).exp() + 1))
sin = periodic(lambda x: series(x, lambda n: -x * x / (2 * n * (2 * n + 1))))
cos = periodic(lambda x: series(Decimal(1), lambda n: -x * x / (2 * n * (2 * n - 1))))
erf = elementary(
    lambda x: 2 / PI.sqrt() / (x * x).exp() * series(x, lambda n: 2 * x * x / (2 * n + 1))
)


def philox(low, high, key):
    """The first two words of Philox4x32-10."""
    (b, a), (d, c), (k1, k0) = (divmod(number, 2**32) for number in (low, high, key))
    for _ in range(10):
        (hi0, lo0), (hi1, lo1) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        a, b, c, d = hi1 ^ b ^ k0, lo1, hi0 ^ d ^ k1, lo0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b


def uniforms(seed, name, step, count):
    """u₀ and u₁ of each element."""
    fnv = 0xCBF29CE484222325
    for byte in name.encode():
        fnv = (fnv ^ byte) * 0x100000001B3 % 2**64
    low, high = philox(fnv, step, seed)
    return [[F32((w >> 8) / 2**24) for w in philox(i, 0, low | high << 32)] for i in range(count)]


def normals(*stream):
    return [sqrt(-2 * log(1 - u0)) * cos(2 * math.pi * u1) for u0, u1 in uniforms(*stream)]
