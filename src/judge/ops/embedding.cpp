// The lookup of rows in a table.

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "judge/ops/layers.hpp"
#include "judge/ops/tiles.hpp"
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
  return {{"weight.grad",
           scatter_sum(call.operand(upstream_name), call["ids"], table, call.placement.sums)}};
}

// Rows of the table, each with the tokens that looked it up. Only the gradient has a formula.
std::vector<Tiling> embedding_tilings(const OpCall& call, std::int64_t tile_elements) {
  const Tensor& table = call["weight"];
  if (!call.has(upstream_name) || table.numel() <= tile_elements || !call.placement.stddevs.empty())
    return {};
  const Tensor dy = reshape(call[upstream_name], {-1, table.size(1)});
  std::multimap<std::int64_t, std::int64_t> tokens;
  for (std::int64_t place = 0; const std::int64_t id : call["ids"].to_vector<std::int64_t>())
    tokens.emplace(id, place++);
  const auto calls = [=](const Rows& rows) {
    std::vector<std::int64_t> ids;
    std::vector<std::int64_t> places;
    for (std::int64_t done = 0; const Range range : rows) {
      for (auto at = tokens.lower_bound(range.begin); at != tokens.lower_bound(range.end); ++at) {
        ids.push_back(done + at->first - range.begin);
        places.push_back(at->second);
      }
      done += range.size();
    }
    OpCall part = call;
    part.inputs = {{"weight", rows_of(table, 0, rows)},
                   {"ids", Tensor::from_vector({std::ssize(ids)}, ids)},
                   {upstream_name, take(dy, 0, Tensor::from_vector({std::ssize(ids)}, places))}};
    return std::vector{part};
  };
  return {{{table.size(0)}, ceil_div(tile_elements, table.size(1)), calls}};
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
  Op op{"embedding",
        "The rows of weight; ranks split the ids",
        {{"weight", "V, D"},
         {"ids", "...", OpInput::Kind::integer},
         optional_input(upstream_name, "..., D")},
        {"--out-dtype"},
        run_embedding,
        embedding_formula,
        embedding_mistakes};
  op.tilings = embedding_tilings;
  return op;
}

}  // namespace goldshard
