"""The composites of docs/numerics.md, on lists of elements, so that a view is just another list.

An op is a generator: it yields its unrounded results, is sent their gradients, and hands out terms.
"""

import math

from rebuild_numbers import F32, dot, erf, exact, exp, log, mean, rounded, sqrt, tanh


class Element(F32):
    """A value, and the terms of its gradient."""

    def __init__(self, _):
        self.terms = []

    def gains(self, *factors):
        self.terms.append(factors)

    def gradient(self, dtype):
        return rounded(exact(self.terms), dtype)


def each(*lists):
    return zip(*lists, strict=True)


def identity(x):
    for xi, dy in each(x, (yield x)):
        xi.gains(dy)


def add(a, b):
    for ai, bi, dy in each(a, b, (yield [float(ai) + float(bi) for ai, bi in each(a, b)])):
        ai.gains(dy)
        bi.gains(dy)


def multiply(a, b):
    for ai, bi, dy in each(a, b, (yield [float(ai) * float(bi) for ai, bi in each(a, b)])):
        ai.gains(dy, bi)
        bi.gains(dy, ai)


def linear(x, weight, bias):
    x = [*x, Element(1)]  # The bias is one more term of the same sum.
    rows = [[*row, b] for row, b in each(weight, bias)]
    for row, dy in each(rows, (yield [exact(each(x, row)) for row in rows])):
        for xi, w in each(x, row):
            xi.gains(dy, w)
            w.gains(dy, xi)


def silu(x):
    sigmoid = 1 / (1 + exp(-x))
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))


def gelu(x):
    c = 0.5 * (1 + erf(x * math.sqrt(0.5)))
    return x * c, c + x * ((1 / math.sqrt(2 * math.pi)) * exp(-0.5 * (x * x)))


def gelu_new(x):
    k, a = math.sqrt(2 / math.pi), 0.044715
    t = tanh(k * (x + a * (x * x * x)))
    return 0.5 * x * (1 + t), 0.5 * ((1 + t) + x * (1 - t * t) * (k * (1 + 3 * a * (x * x))))


def relu(x):
    return (x, 1) if x > 0 else (0.0, 0)


def activation(x, name):
    functions = {f.__name__: f for f in (silu, gelu, gelu_new, relu)}
    y, slopes = each(*map(gelu_new if name == "gelu_pytorch_tanh" else functions[name], x))
    for xi, s, dy in each(x, slopes, (yield y)):
        xi.gains(dy, s)


def soft_cap(x, c):
    t = [tanh(xi / c) for xi in x]
    for xi, ti, dy in each(x, t, (yield [c * ti for ti in t])):
        xi.gains(dy, 1 - ti * ti)


def drop(x, kept, rate):
    return [xi * (1 / (1 - rate)) if keep else F32(0) for xi, keep in each(x, kept)]


def dropout(x, kept, rate):
    dy = yield drop(x, kept, rate)
    for xi, term in each(x, drop(dy, kept, rate)):
        xi.gains(term)


def layer_norm(x, w, b, eps):
    centre = mean(x)
    c = [xi - centre for xi in x]
    r = 1 / sqrt(mean(c, c) + eps)
    h = [ci * r for ci in c]
    dy = yield [exact([(hi, wi), (bi,)]) for hi, wi, bi in each(h, w, b)]
    g = [dyi * wi for dyi, wi in each(dy, w)]
    mean_g, mean_gh = mean(g), mean(g, h)
    for i in range(len(x)):
        x[i].gains(r, (g[i] - mean_g) - h[i] * mean_gh)
        w[i].gains(dy[i], h[i])
        b[i].gains(dy[i])


def rms_norm(x, w, eps, offset=False):
    gain = [1 + wi for wi in w] if offset else w
    r = 1 / sqrt(mean(x, x) + eps)
    h = [xi * r for xi in x]
    dy = yield [hi * wi for hi, wi in each(h, gain)]
    g = [dyi * wi for dyi, wi in each(dy, gain)]
    mean_gh = mean(g, h)
    for i in range(len(x)):
        x[i].gains(r, g[i] - h[i] * mean_gh)
        w[i].gains(dy[i], h[i])


def rotary(x, c, s):
    """One head at one position."""
    half = len(c)

    def turn(v, s):
        pairs = list(each(v[:half], v[half : 2 * half], c, s))
        first = [[(a, ci), (-b, si)] for a, b, ci, si in pairs]
        second = [[(b, ci), (a, si)] for a, b, ci, si in pairs]
        return first + second + [[(other,)] for other in v[2 * half :]]

    dy = yield map(exact, turn(x, s))
    for xi, terms in each(x, turn(dy, [-si for si in s])):
        xi.terms += terms


def attention(q, keys, values, scale, cap, kept, rate):
    """One query, with only the keys and values that it may see."""
    z = [dot(q, k) * scale for k in keys]
    if cap:
        t = [tanh(zj / cap) for zj in z]
        z = [cap * tj for tj in t]
    e = [exp(zj - max(z)) for zj in z]
    p = [ei / dot(e) for ei in e]
    dropped = drop(p, kept, rate)
    dy = yield [exact(each(dropped, [v[i] for v in values])) for i in range(len(q))]
    dp = drop([dot(dy, v) for v in values], kept, rate)
    for j, (k, v) in enumerate(each(keys, values)):
        ds = p[j] * (dp[j] - dot(p, dp)) * (1 - t[j] * t[j] if cap else 1) * scale
        for i in range(len(q)):
            q[i].gains(ds, k[i])
            k[i].gains(ds, q[i])
            v[i].gains(dropped[j], dy[i])


def route(z, chosen, normalize, probabilities, balancing):
    """One token's weights. `balancing` is filled in before backward, or stays empty."""
    e = [exp(zi - max(z)) for zi in z]
    probabilities += (p := [ei / dot(e) for ei in e])
    total = dot([p[i] for i in chosen])
    w = [p[i] / total if normalize else p[i] for i in chosen]
    dw = yield w
    g = dict(each(chosen, [(dwi - dot(w, dw)) / total for dwi in dw] if normalize else dw))
    dp = [g.get(i, F32(0)) + (balancing[i] if balancing else 0) for i in range(len(z))]
    for i, zi in enumerate(z):
        zi.gains(p[i], dp[i] - dot(p, dp))


def weighted_sum(results, weights):
    dy = yield [exact(each(column, weights)) for column in each(*results)]
    for y, w in each(results, weights):
        for yi, dyi in each(y, dy):
            yi.gains(dyi, w)
            w.gains(dyi, yi)


def cross_entropy(x, label, dy):
    """One token's loss. Backward starts here, so its terms are handed out at once."""
    z = [xi - max(x) for xi in x]
    e = [exp(zi) for zi in z]
    total = dot(e)
    for i in range(len(x)):
        x[i].gains(e[i] / total - (i == label), dy)
    return log(total) - z[label]
