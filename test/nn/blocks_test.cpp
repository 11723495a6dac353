// What is computed a block at a time has the bits of the plain version.

#include <cmath>

#include <goldshard/nn/loss.hpp>

#include "nn/attention_block.hpp"
#include "support/gradients.hpp"

namespace goldshard::test {
namespace {

constexpr std::int64_t queries = 21;
constexpr std::int64_t keys = 26;

Tensor heads(std::int64_t rows, const char* name, DType dtype = DType::f32) {
  return cast(normal({2, 2, rows, 4}, {.name = name}), dtype);
}

AttentionInputs inputs(const AttentionOptions& options, DType dtype = DType::f32) {
  return {heads(queries, "q", dtype), heads(keys, "k", dtype), heads(keys, "v", dtype), options};
}

void check_blocks(const AttentionInputs& in) {
  const DType dtype = in.q.dtype();
  const Tensor dy = slice(heads(queries, "dy", dtype), 3, {0, in.v.size(3)});
  const Attended plain = attend_at_once(in);
  const std::vector<Sum> wanted = plain.backward(dy);
  for (const std::int64_t block : {1, 8, 64}) {
    const Attended found = attend_in_blocks(in, block);
    CHECK(same_bits(found.output, plain.output));
    const std::vector<Sum> gradients = found.backward(dy);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      CHECK(same_bits(gradients[i].round(dtype), wanted[i].round(dtype)));
      // All but the last digits cancel, so that every addend is needed again.
      const Sum most(-wanted[i].round(DType::f32));
      CHECK(
          same_bits((gradients[i] + most).round(DType::f32), (wanted[i] + most).round(DType::f32)));
    }
  }
}

TEST_CASE("attention in blocks, with each option, and also with sinks and narrower values") {
  const Tensor mask = less(normal({2, 1, queries, keys}, {.name = "mask"}), -1);
  const std::vector<AttentionOptions> all{
      {},
      {.scale = 30, .causal = false},
      {.dropout = {0.3}},
      {.window = 5, .softcap = 2},
      {.mask = mask},
      {.mask = greater(arange(keys), 14)},
      {.causal = false, .bias = select(mask, normal({keys}, {}), -HUGE_VAL)},
      {.documents = broadcast_to(arange(keys) / 7, {2, keys})}};
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    for (const AttentionOptions& options : all) {
      INFO(to_string(dtype), ", options ", &options - all.data());
      AttentionInputs in = inputs(options, dtype);
      check_blocks(in);
      in.sinks = Tensor({2, 1, 1}, {1.5, dtype == DType::f16 ? -HUGE_VAL : -0.5});
      in.v = slice(in.v, 3, {0, 3});
      check_blocks(in);
    }
  }
}

TEST_CASE("an inf or NaN reaches the same results in blocks") {
  for (const double bad : {HUGE_VAL, std::nan("")}) {
    for (Tensor AttentionInputs::*which :
         {&AttentionInputs::q, &AttentionInputs::k, &AttentionInputs::v}) {
      AttentionInputs in = inputs({.window = 6});
      Tensor& x = in.*which;
      x = select(unsqueeze(equal(arange(x.size(2)), 11), 1), bad, x);
      check_blocks(in);
    }
  }
}

TEST_CASE("documents are the mask that they stand for, on rows long enough for blocks") {
  const std::int64_t length = long_queries + 30;
  const Tensor ids = reshape(arange(length) / 100, {1, length});
  const Variable q(normal({1, length, 2, 4}, {}));
  const Variable kv(normal({1, length, 1, 4}, {.name = "kv"}));
  const Tensor packed = attention(q, kv, kv, {.documents = ids}).value();
  CHECK(same_bits(packed, attention(q, kv, kv, {.mask = equal(transpose(ids), ids)}).value()));
  const Variable own = slice(kv, 1, {100, 200});
  CHECK(same_bits(slice(packed, 1, {100, 200}),
                  attention(slice(q, 1, {100, 200}), own, own).value()));
  CHECK_REFUSES(attention(q, kv, kv, {.documents = arange(length)}), "documents must be");
}

TEST_CASE("the loss of many tokens over a large vocabulary is that of each token alone") {
  constexpr std::int64_t tokens = 9;
  constexpr std::int64_t vocabulary = 50000;
  const Tensor logits = cast(normal({tokens, vocabulary}, {}) * 4, DType::bf16);
  const Tensor labels = select(equal(arange(tokens), 4), -100, arange(tokens) * 5000);
  const auto run = [&](Range rows) {
    const Variable x(slice(logits, 0, rows));
    const Variable loss = cross_entropy(x, slice(labels, 0, rows), {.label_smoothing = 0.1});
    backward(loss, ones(loss.shape()));
    return std::pair{loss.value(), x.grad()};
  };
  const auto [losses, gradient] = run({0, tokens});
  for (std::int64_t i = 0; i < tokens; ++i) {
    const auto alone = run({i, i + 1});
    CHECK(same_bits(alone.first, slice(losses, 0, {i, i + 1})));
    CHECK(same_bits(alone.second, slice(gradient, 0, {i, i + 1})));
  }
}

}  // namespace
}  // namespace goldshard::test
