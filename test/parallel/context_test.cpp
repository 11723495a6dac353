#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <goldshard/nn/parameter.hpp>
#include <goldshard/parallel/context.hpp>

#include "support/gradients.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

// For the queries of `scores`, which is a part of [B, H, T, S].
AttentionOptions context_options(const std::string& kind, const Slice& scores) {
  const std::int64_t length = scores.global_shape()[3];
  if (kind == "full") return {.causal = false};
  if (kind == "window") return {.window = 3, .softcap = 2};
  if (kind == "dropout") return {.dropout = {0.3, {.seed = 1}, scores}};
  if (kind == "mask") {
    return {.mask = less(uniform(scores, {.seed = 2}), 0.6), .bias = normal(scores, {.seed = 3})};
  }
  if (kind == "documents") return {.documents = stack({arange(length) / 3, arange(length) / 5})};
  return {};
}

void check_context(const Group& group, ContextOrder order, const Shape& of_q, DType dtype,
                   const std::string& kind) {
  const std::int64_t length = of_q[1];
  INFO(group.size(), " ranks, length ", length, ", ", kind, ", order ", static_cast<int>(order));
  const Shape of_kv{of_q[0], length, 1, of_q[3]};
  const Slice scores({of_q[0], of_q[2], length, length});
  const Tensor dy = noise(of_q, 4, dtype);
  const std::vector dense{Variable(noise(of_q, 1, dtype)), Variable(noise(of_kv, 2, dtype)),
                          Variable(noise(of_kv, 3, dtype))};
  const Variable expected = attention(dense[0], dense[1], dense[2], context_options(kind, scores));
  backward(expected, dy);

  const ContextSplit context(length, group, order);
  std::vector<Variable> own = dense;
  for (Variable& x : own) x = Variable(context.own(x.value()));
  const Variable y = context.attention(own[0], own[1], own[2],
                                       context_options(kind, scores.with(2, context.positions())));
  backward(y, context.own(dy));
  CHECK(same_bits(y.value(), context.own(expected.value())));
  for (std::size_t i = 0; i < 3; ++i) CHECK(same_bits(own[i].grad(), context.own(dense[i].grad())));
}

TEST_CASE("attention over split positions has the dense bits") {
  for (const int ranks : {1, 2, 3, 5}) {
    on_ranks(ranks, [](const Group& group) {
      for (const ContextOrder order : {ContextOrder::zigzag, ContextOrder::contiguous}) {
        for (const std::string kind :
             {"causal", "full", "window", "dropout", "mask", "documents"}) {
          check_context(group, order, {2, 2, 2, 4}, DType::f32, kind);
          check_context(group, order, {2, 11, 2, 4}, DType::f32, kind);
        }
        check_context(group, order, {2, 7, 2, 4}, DType::bf16, "causal");
      }
    });
  }
}

TEST_CASE("so has attention over rows that are long enough to be taken in blocks") {
  on_ranks(2, [](const Group& group) {
    for (const std::string kind : {"causal", "window", "documents", "dropout"})
      check_context(group, ContextOrder::zigzag, {2, 531, 1, 2}, DType::f32, kind);
  });
}

TEST_CASE("the ranks' terms of the sinks' gradient add up to the dense bits") {
  for (const std::int64_t length : {2, 11, 300}) {
    const Tensor q = noise({2, length, 2, 4}, 1);
    const Tensor k = noise({2, length, 1, 4}, 2);
    const Tensor v = noise({2, length, 1, 3}, 3);
    const Tensor dy = noise({2, length, 2, 3}, 4);
    const Parameter dense("sinks", noise({2}, 5));
    const Variable expected = attention(constant(q), constant(k), constant(v), {.sinks = dense});
    backward(expected, dy);
    const Tensor gradient = dense.grad();
    on_ranks(3, [&](const Group& group) {
      const ContextSplit context(length, group);
      const auto own = [&](const Tensor& x) { return Variable(context.own(x)); };
      const Parameter sinks("sinks", dense.master(), {.summed_over = {group}});
      const Variable y = context.attention(own(q), own(k), own(v), {.sinks = sinks});
      backward(y, context.own(dy));
      CHECK(same_bits(y.value(), context.own(expected.value())));
      CHECK(same_bits(sinks.grad(), gradient));
    });
  }
}

TEST_CASE("zigzag pairs early positions with late ones") {
  on_ranks(3, [](const Group& group) {
    const Tensor all = reshape(arange(7), {1, 7});
    const std::vector<std::vector<double>> zigzag{{0, 1, 6}, {2, 5}, {3, 4}};
    const std::vector<std::vector<double>> contiguous{{0, 1, 2}, {3, 4}, {5, 6}};
    CHECK(ContextSplit(7, group).own(all).to_vector() == zigzag[group.rank()]);
    CHECK(ContextSplit(7, group, ContextOrder::contiguous).own(all).to_vector() ==
          contiguous[group.rank()]);
  });
}

TEST_CASE("ContextSplit refuses tensors of another length") {
  on_ranks(2, [](const Group& group) {
    const ContextSplit context(8, group);
    CHECK_REFUSES(context.own(zeros({1, 7})), "needs [B, 8, ...]");
    CHECK_REFUSES(context.gather(Variable(zeros({1, 8, 2}))), "holds 4 of 8 positions");
  });
}

}  // namespace
}  // namespace goldshard::test
