#include <cmath>

#include <goldshard/nn/attention.hpp>
#include <goldshard/nn/layers.hpp>
#include <goldshard/nn/loss.hpp>

#include "nn/vocabulary.hpp"
#include "support/gradients.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("activations, softmax and norms agree with finite differences") {
  const Tensor a = 2 * noise({2, 3, 5});
  CHECK_GRADIENTS(relu(x[0]), a);
  CHECK_GRADIENTS(silu(x[0]), a);
  CHECK_GRADIENTS(gelu(x[0]), a);
  CHECK_GRADIENTS(softplus(x[0]), a);
  CHECK_GRADIENTS(gelu_tanh(x[0]), a);
  CHECK_GRADIENTS(softmax(x[0]), a);
  CHECK_GRADIENTS(log_softmax(x[0]), a);
  CHECK_GRADIENTS(layer_norm(x[0], x[1], x[2], 0.1), a, noise({5}, 2), noise({5}, 3));
  CHECK_GRADIENTS(rms_norm(x[0], x[1], 0.1), a, noise({5}, 2));
  CHECK_GRADIENTS(offset_rms_norm(x[0], x[1], 0.1), a, noise({5}, 2));
  CHECK_GRADIENTS(softcap(x[0], 1.5), a);
  CHECK_GRADIENTS(clamped_swiglu(x[0], x[1], {.limit = 0.7}), a, noise(a.shape(), 2));
  CHECK_GRADIENTS(dropout(x[0], {.probability = 0.4}), a);
}

TEST_CASE("attention and rotary agree with finite differences") {
  const Tensor q = noise({2, 2, 4, 2});
  const Tensor k = noise({2, 3, 2, 2}, 2);
  const Tensor v = noise({2, 3, 2, 2}, 3);
  CHECK_GRADIENTS(attention(x[0], x[1], x[2]), q, k, v);
  CHECK_GRADIENTS(attention(x[0], x[1], x[2], {.scale = 2, .causal = false, .dropout = {0.3}}), q,
                  k, v);
  CHECK_GRADIENTS(rotary(x[0], rotary_frequencies(4, 10), {.first_position = 3}),
                  noise({1, 3, 2, 4}));
}

TEST_CASE("so they do with windows, caps, masks, positions and partial turns") {
  const Tensor q = noise({2, 4, 2, 2});
  const Tensor k = noise({2, 4, 1, 2}, 2);
  const Tensor mask({2, 1, 1, 4}, {0, 1, 1, 1, 1, 1, 0, 1}, DType::boolean);
  CHECK_GRADIENTS(attention(x[0], x[1], x[2], {.window = 2, .softcap = 0.7, .mask = mask}), q, k,
                  noise(k.shape(), 3));
  const RotaryOptions options{
      .positions = Tensor({2, 2}, {5, 0, 1, 9}, DType::i32), .scale = 1.3, .partial = true};
  CHECK_GRADIENTS(rotary(x[0], rotary_frequencies(4, 10), options), noise({2, 2, 2, 5}));
}

TEST_CASE("so they do with sinks, wider values and interleaved pairs") {
  const Tensor q = noise({2, 3, 4, 2});
  const Tensor k = noise({2, 3, 2, 2}, 2);
  const Tensor v = noise({2, 3, 2, 5}, 3);
  const Tensor mask({3}, {0, 1, 1}, DType::boolean);
  CHECK_GRADIENTS(attention(x[0], x[1], x[2], {.sinks = x[3]}), q, k, v, noise({4}, 4));
  CHECK_GRADIENTS(
      attention(x[0], x[1], x[2], {.dropout = {0.3}, .softcap = 0.7, .mask = mask, .sinks = x[3]}),
      q, k, v, noise({4}, 4));
  CHECK_GRADIENTS(rotary(x[0], rotary_frequencies(4, 10),
                         {.first_position = 2, .partial = true, .pairs = RotaryPairs::interleaved}),
                  noise({2, 2, 2, 5}));
}

TEST_CASE("a sink is one more key, whose value is zero") {
  const Variable q(noise({2, 5, 2, 4}));
  const Variable k(noise({2, 6, 2, 4}, 2));
  const Variable v(noise({2, 6, 2, 3}, 3));
  const Tensor sinks({2}, {4, -1});
  const auto with_first = [](const Variable& x) {
    return concatenate({constant(zeros({2, 1, 2, x.shape()[3]})), x}, 1);
  };
  const Tensor bias = concatenate({reshape(sinks, {2, 1, 1}), zeros({2, 1, 6})}, 2);
  CHECK(same_bits(attention(q, k, v, {.sinks = constant(sinks)}).value(),
                  attention(q, with_first(k), with_first(v), {.bias = bias}).value()));
  CHECK_REFUSES(attention(q, k, v, {.sinks = constant(zeros({3}))}), "each of the 2 query heads");
  CHECK_REFUSES(attention(q, k, slice(v, 1, {0, 5})), "v [B, S, KV, E]");
}

TEST_CASE("a sink of -inf is the same as none, even for a query that has no key") {
  const Variable x(noise({1, 3, 1, 2}));
  const Variable sinks(full({1}, -HUGE_VAL));
  const Tensor mask({3}, {0, 1, 1}, DType::boolean);
  const Variable y = attention(x, x, x, {.mask = mask, .sinks = sinks});
  backward(y, noise(y.shape(), 2));
  CHECK(same_bits(y.value(), attention(x, x, x, {.mask = mask}).value()));
  CHECK(same_bits(sinks.grad(), zeros({1})));
}

TEST_CASE("interleaved pairs are the halves' pairs, with the features in another order") {
  const Variable x(noise({2, 3, 2, 7}));
  const Tensor order({7}, {0, 2, 4, 1, 3, 5, 6}, DType::i64);
  const Tensor table = rotary_frequencies(6, 10);
  CHECK(
      same_bits(take(rotary(x, table, {.partial = true, .pairs = RotaryPairs::interleaved}).value(),
                     3, order),
                rotary(take(x, 3, order), table, {.partial = true}).value()));
}

TEST_CASE("a query averages the values that its window and mask leave, or gives zeros") {
  const Variable flat = constant(zeros({1, 4, 1, 1}));
  const auto attend = [&](const AttentionOptions& options, double second = 2) {
    const Variable v = constant(Tensor({1, 4, 1, 1}, {1, second, 4, 8}));
    return reshape(attention(flat, flat, v, options).value(), {4});
  };
  CHECK(same_bits(attend({.window = 2}), Tensor({4}, {1, 1.5, 3, 6})));
  const Tensor mask({4}, {0, 0, 1, 1}, DType::boolean);
  CHECK(same_bits(attend({.mask = mask}, NAN), Tensor({4}, {0, 0, 4, 6})));
  CHECK(same_bits(attend({.window = 1, .mask = mask}), Tensor({4}, {0, 0, 4, 8})));

  CHECK_REFUSES(attend({.window = 0}), "window");
  CHECK_REFUSES(attend({.causal = false, .window = 2}), "window");
  CHECK_REFUSES(attend({.softcap = 0}), "cap");
  CHECK_REFUSES(attend({.mask = ones({4})}), "booleans");
  CHECK_REFUSES(attend({.mask = ones({3}, DType::boolean)}), "attention");
}

TEST_CASE("rotary turns by the given positions, and only the features that have a frequency") {
  const Variable x = constant(Tensor({1, 1, 1, 3}, {1, 0, 7}));
  const Tensor two({1, 1}, {2}, DType::i64);
  const RotaryOptions options{.first_position = 1, .positions = two, .scale = 2, .partial = true};
  CHECK(same_bits(rotary(x, ones({1}), options).value(),
                  Tensor({1, 1, 1, 3}, {2 * std::cos(3.0), 2 * std::sin(3.0), 7})));
  CHECK_REFUSES(rotary(x, ones({1})), "D/2 frequencies");
  CHECK_REFUSES(rotary(x, ones({1}), {.positions = ones({1, 1}), .partial = true}), "integers");
}

TEST_CASE("an offset norm adds its 1 in f32") {
  // In bf16, 1 + w would round to 1, and the product with it to the smaller neighbour.
  const Variable x = constant(Tensor({2}, {1, 7}, DType::bf16));
  const Variable w = constant(full({2}, 0x1p-8, DType::bf16));
  CHECK(same_bits(offset_rms_norm(x, w, 0).value(),
                  cast(Tensor({2}, {0.2, 1.4}) * (1 + 0x1p-8), DType::bf16)));
  CHECK_FALSE(same_bits(offset_rms_norm(x, w, 0).value(), rms_norm(x, w + 1.0, 0).value()));
}

TEST_CASE("lookup and cross-entropy agree with finite differences") {
  const Tensor labels({2, 2}, {4, -100, 0, 4}, DType::i64);
  CHECK_GRADIENTS(cross_entropy(x[0], labels), noise({2, 2, 5}));
  CHECK_GRADIENTS(cross_entropy(x[0], labels, {.label_smoothing = 0.2}), noise({2, 2, 5}));
  CHECK_GRADIENTS(look_up(x[0], maximum(labels, 1), {5, {0, 5}}, {}), noise({5, 3}));
}

TEST_CASE("log_softmax stays finite where softmax underflows, and takes masked logits") {
  const Variable x(Tensor({4}, {-HUGE_VAL, 0, 1024, 1024}));
  const Variable y = log_softmax(x);
  const double ln2 = std::log(2.0);
  CHECK(same_bits(y.value(), Tensor({4}, {-HUGE_VAL, -1024 - ln2, -ln2, -ln2})));
  backward(y, ones({4}));
  CHECK(same_bits(x.grad(), Tensor({4}, {1, 1, -1, -1})));
}

TEST_CASE("composites have the values of their formulas") {
  const Variable x = constant(Tensor({2}, {-1, 2}));
  CHECK(relative_error(gelu(x).value(), Tensor({2}, {-0.15865525393, 1.9544997361})) < 1e-7);
  CHECK(relative_error(gelu_tanh(x).value(), Tensor({2}, {-0.15880800939, 1.9545976941})) < 1e-7);
  CHECK(relative_error(silu(x).value(), Tensor({2}, {-0.26894142137, 1.761594156})) < 1e-7);
  CHECK(relative_error(softplus(x).value(), Tensor({2}, {0.31326168752, 2.12692801104})) < 1e-7);
  CHECK(relative_error(softplus(constant(full({1}, -30))).value(), full({1}, 9.357623e-14)) < 1e-7);
  CHECK(relative_error(softmax(x).value(), Tensor({2}, {0.04742587318, 0.95257412682})) < 1e-7);
  CHECK(same_bits(rms_norm(constant(Tensor({4}, {1, 1, 7, 7})), constant(ones({4})), 0).value(),
                  Tensor({4}, {1, 1, 7, 7}) * 0.2));
  // Pairs are (i, i + D/2), not neighbours.
  const Tensor rotated = rotary(constant(Tensor({1, 1, 1, 4}, {1, 0, 0, 0})), rotary_frequencies(4),
                                {.first_position = 1})
                             .value();
  CHECK(same_bits(rotated, Tensor({1, 1, 1, 4}, {std::cos(1.0), 0, std::sin(1.0), 0})));
  CHECK(rotary_frequencies(4, 500000).to_vector()[1] == doctest::Approx(0.00141421));
}

TEST_CASE("a later position cannot reach an earlier one, even as an infinity") {
  const Tensor q = noise({1, 3, 1, 2});
  const Tensor clean = noise({1, 3, 1, 2}, 2);
  const Tensor spoilt = select(reshape(equal(arange(3), 2), {3, 1, 1}), INFINITY, clean);
  const auto first_two = [&](const Tensor& kv) {
    const Variable query(q);
    const Variable out = attention(query, constant(kv), constant(kv));
    backward(out, noise(q.shape(), 3));
    return slice(concatenate({out.value(), query.grad()}, 0), 1, {0, 2});
  };
  CHECK(same_bits(first_two(spoilt), first_two(clean)));
}

TEST_CASE("an ignored token has no loss and no gradient, whatever its logits") {
  const Variable logits(Tensor({2, 2}, {0, 0, NAN, INFINITY}));
  const Variable losses = cross_entropy(logits, Tensor({2}, {1, -100}, DType::i64));
  backward(sum(losses));
  CHECK(same_bits(losses.value(), Tensor({2}, {std::log(2.0), 0})));
  CHECK(same_bits(logits.grad(), Tensor({2, 2}, {0.5, -0.5, 0, 0})));
  CHECK_REFUSES(cross_entropy(logits, Tensor({2}, {0, 2}, DType::i64)), "label 2 at position [1]");
}

TEST_CASE("dropout keeps the same elements under any split") {
  const DropoutOptions options{.probability = 0.5, .key = {.seed = 9}};
  const Tensor dense = dropout(constant(ones({4, 64})), options).value();
  CHECK(mean(dense).item() == doctest::Approx(1).epsilon(0.1));
  CHECK(all(logical_or(equal(dense, 0), equal(dense, 2))));
  CHECK_FALSE(same_bits(slice(dense, 0, {0, 2}), slice(dense, 0, {2, 4})));
  for (const int axis : {0, 1}) {
    for (const int ranks : {2, 4}) {
      std::vector<Tensor> parts;
      for (int rank = 0; rank < ranks; ++rank) {
        DropoutOptions local = options;
        local.slice = Slice({4, 64}).with(axis, balanced_range(dense.size(axis), ranks, rank));
        parts.push_back(dropout(constant(ones(local.slice->local_shape())), local).value());
      }
      CHECK(same_bits(concatenate(parts, axis), dense));
    }
  }
}

TEST_CASE("a parameter's gradient is rounded to f32, not to its working dtype") {
  const Parameter w("w", full({}, 1.001), {.dtype = DType::bf16});
  CHECK(w.value().item() == 1);
  CHECK(same_bits(w.master(), full({}, 1.001)));
  backward(w * 256.0 + w * 1.0);
  CHECK(same_bits(w.grad(), full({}, 257)));
}

TEST_CASE("an embedding passes no gradient to its padding row") {
  const Embedding layer(Parameter("table", noise({3, 1})), 1);
  backward(sum(layer(Tensor({4}, {2, 1, 2, 0}, DType::i32))));
  CHECK(same_bits(layer.weight().grad(), Tensor({3, 1}, {1, 0, 2})));
  CHECK_REFUSES(Embedding(layer.weight(), 3), "padding id 3 is outside [0, 3)");
}

}  // namespace
}  // namespace goldshard::test
