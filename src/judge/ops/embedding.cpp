// The lookup of rows in a table.

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "judge/ops/layers.hpp"
#include "judge/statistics/narrow.hpp"
#include "nn/vocabulary.hpp"

namespace goldshard {
namespace {

NamedTensors run_embedding(const OpCall& call, const Group& world) {
  return differentiate(call, call.dtype, [&](const Variables& inputs) {
    const Tensor& ids = call["ids"];
    (void)checked_ids("embedding: id", ids, call["weight"].size(0));
    const Tensor mine = own_share(reshape(ids, {ids.numel()}), 0, world);
    const Variable rows = take(copy_to_region(inputs.at("weight"), world), 0, mine);
    Shape shape = ids.shape();
    shape.push_back(call["weight"].size(1));
    return reshape(gather_from_region(rows, world, 0), shape);
  });
}

Results embedding_formula(const OpCall& call) {
  const Shape& table = call["weight"].shape();
  if (!call.has(upstream_name) || numel(table) == 0) return {};
  const Tensor targets =
      unsqueeze(cast(call["ids"], DType::i64), -1) * static_cast<double>(table[1]) +
      arange(table[1]);
  return {{"weight.grad",
           scatter_sum(call.operand(upstream_name), targets, table, call.placement.sums)}};
}

Mistakes embedding_mistakes(const OpCall& call, const NamedTensors&) {
  if (!call.has(upstream_name) || size_of(call.dtype) > 2) return {};
  const NarrowAccumulator narrow{call.dtype};
  const auto outcome = [=](const OpCall& wide) {
    return NamedTensors{{"weight.grad", narrow.sum_by_id(wide[upstream_name], wide["ids"],
                                                         wide["weight"].size(0))}};
  };
  return {{cause::narrow_accumulator, narrow.claim("the gradients of a row's tokens"), outcome}};
}

}  // namespace

Op embedding_op() {
  return {"embedding",
          "The rows of weight; ranks split the ids",
          {{"weight", "V, D"},
           {"ids", "...", OpInput::Kind::integer},
           optional_input(upstream_name, "..., D")},
          {"--out-dtype"},
          run_embedding,
          embedding_formula,
          embedding_mistakes};
}

}  // namespace goldshard
