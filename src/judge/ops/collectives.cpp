// Row r of `x` is rank r's input. Where ranks end with different values, so is row r of `out`.

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "judge/ops/op.hpp"

namespace goldshard {
namespace {

Tensor own_row(const OpCall& call, const Group& world) {
  const Tensor row = slice(call["x"], 0, {world.rank(), world.rank() + 1});
  return reshape(row, Shape(row.shape().begin() + 1, row.shape().end()));
}

NamedTensors by_rank(const Tensor& mine, const Group& world) {
  return {{"out", gather(mine, world).value_or(Tensor())}};
}

// The collective itself would round to the input's dtype first.
Tensor add_into(DType dtype, const Tensor& x, ReduceOp op, const Group& world) {
  if (!is_float(x.dtype()) || x.dtype() == DType::f64) {
    refuse("all_reduce: an exact sum in another dtype needs f32, f16 or bf16, not ", x.dtype());
  }
  const Tensor total =
      Sum(x).partial_over(world).round(dtype, {.divisor = op == ReduceOp::avg ? world.size() : 1});
  const Tensor plain = all_reduce(x, world);  // It knows the sign of an exact zero.
  return select(equal(plain, 0), cast(plain, dtype), total);
}

NamedTensors run_all_reduce(const OpCall& call, const Group& world) {
  const Tensor x = own_row(call, world);
  const OpSettings& settings = call.settings;
  const bool adds = settings.reduce == ReduceOp::sum || settings.reduce == ReduceOp::avg;
  if (adds && settings.algorithm == Algorithm::exact && call.dtype != x.dtype()) {
    return {{"out", add_into(call.dtype, x, settings.reduce, world)}};
  }
  return {{"out", cast(all_reduce(x, world, {settings.reduce, settings.algorithm}), call.dtype)}};
}

NamedTensors run_reduce(const OpCall& call, const Group& world) {
  const OpSettings& settings = call.settings;
  const Tensor x = own_row(call, world);
  const auto result = reduce(x, world, {settings.reduce, settings.root, settings.algorithm});
  return {{"out", broadcast(result.value_or(x), world, {settings.root})}};
}

NamedTensors run_reduce_scatter(const OpCall& call, const Group& world) {
  const ReduceScatterOptions options{.op = call.settings.reduce,
                                     .algorithm = call.settings.algorithm};
  return by_rank(reduce_scatter(own_row(call, world), world, options), world);
}

NamedTensors run_all_gather(const OpCall& call, const Group& world) {
  return {{"out", all_gather(own_row(call, world), world)}};
}

NamedTensors run_gather(const OpCall& call, const Group& world) {
  const RootOptions root{call.settings.root};
  return {{"out",
           broadcast(gather(own_row(call, world), world, root).value_or(call["x"]), world, root)}};
}

NamedTensors run_broadcast(const OpCall& call, const Group& world) {
  return {{"out", broadcast(own_row(call, world), world, {call.settings.root})}};
}

NamedTensors run_scatter(const OpCall& call, const Group& world) {
  return by_rank(scatter_tensor(own_row(call, world), world, 0, {.root = call.settings.root}),
                 world);
}

NamedTensors run_all_to_all(const OpCall& call, const Group& world) {
  return by_rank(all_to_all(own_row(call, world), world), world);
}

Results reduction_formula(const OpCall& call) {
  const ReduceOp op = call.settings.reduce;
  if (op == ReduceOp::min || op == ReduceOp::max || !is_float(call["x"].dtype())) return {};
  const DType dtype = call["x"].dtype();
  std::vector<Bounded> rows;
  for (const Tensor& row : split(call["x"], 0, std::vector<std::int64_t>(call.ranks, 1))) {
    const Bounded x(row);
    rows.push_back(op == ReduceOp::avg ? stored(x / call.ranks, call.dtype) : x);
  }
  if (op != ReduceOp::prod) return {{"out", add_stored(rows, call.dtype)}};
  Bounded total = 1.0;
  for (const Bounded& row : rows) total = stored(total * row, dtype);
  return {{"out", total}};
}

}  // namespace

std::vector<Op> collective_ops() {
  const std::vector<OpInput> rows{{"x", "R, ...", OpInput::Kind::any}};
  const std::vector<OpInput> divisible{{"x", "R, N, ...", OpInput::Kind::any}};
  return {
      {"all_reduce",
       "Every rank's out [...]",
       rows,
       {"--reduce", "--algorithm", "--out-dtype"},
       run_all_reduce,
       reduction_formula},
      {"reduce",
       "The root's out [...]",
       rows,
       {"--reduce", "--algorithm", "--root"},
       run_reduce,
       reduction_formula},
      {"reduce_scatter",
       "out [R, N/R, ...]",
       divisible,
       {"--reduce", "--algorithm"},
       run_reduce_scatter,
       reduction_formula},
      {"all_gather", "Every rank's out [R, ...]", rows, {}, run_all_gather, exact},
      {"gather", "The root's out [R, ...]", rows, {"--root"}, run_gather, exact},
      {"broadcast", "Every rank's out [...]", rows, {"--root"}, run_broadcast, exact},
      {"scatter",
       "out [R, N/R, ...], from the root's row",
       divisible,
       {"--root"},
       run_scatter,
       exact},
      {"all_to_all", "out [R, N, ...]", divisible, {}, run_all_to_all, exact},
  };
}

}  // namespace goldshard
