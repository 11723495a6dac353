#include "compare/replay/entry.hpp"

#include <cmath>
#include <memory>

#include "judge/ops/tiles.hpp"

namespace goldshard::replay {
namespace {

// In f32, which is one more rounding. Where infinities met, nothing is known, so the σ is NaN.
Fields kept_of(const Bounded& result, DType dtype) {
  using bounds::Number;
  const Bounded x = is_narrow(dtype) ? stored(result, dtype) : result;
  const auto with_f32 = [](double variance, double value) {
    return std::sqrt(variance + square(bounds::operation.error_stddev(value)));
  };
  return {x.tensor<float>([](const Number& n) { return n.value; }),
          x.tensor<float>([=](const Number& n) { return with_f32(n.variance, n.value); }),
          x.tensor<float>([=](const Number& n) { return with_f32(n.in_all, n.value); })};
}

}  // namespace

Node entry_node(const Setting& setting, const Op& op, Inputs inputs, const Fitting& fitting) {
  const auto entry = std::make_shared<const Op>(op);
  Node node;
  node.inputs = std::move(inputs);
  node.run = [=](const OpCall& call) { return entry->run(call.in_f32(), Group()); };
  node.formula = [=](const OpCall& call) {
    const auto finish = [&](const std::string&, const Bounded& x) {
      return kept_of(x, call.dtype);
    };
    NamedTensors all;
    for (const auto& [name, kept] : formula_in_tiles(*entry, call, finish))
      all.insert({{name, kept[0]}, {stddev_of(name), kept[1]}, {in_all_of(name), kept[2]}});
    return all;
  };
  node.entry_mistakes = [=, prepare = fitting.prepare](OpCall call, const NamedTensors& dumped) {
    if (prepare) prepare(call);
    Mistakes all = mistakes_of(*entry, call, dumped);
    for (Mistake& mistake : all)
      mistake.outcome = [wrong = mistake.outcome](const OpCall& c) { return wrong(c.in_f32()); };
    return all;
  };
  node.has_constants = false;
  const DType dtype = setting.recipe.dtype;
  node.call.dtype = dtype;
  node.call.placement = {dtype,
                         {computing_in(dtype), fitting.parts,
                          setting.allowed.contains(cause::narrow_accumulator), setting.cut()}};
  return wrapped(node, [fitting](const Function& inner, const OpCall& given) {
    OpCall call = given;
    if (fitting.prepare) fitting.prepare(call);
    NamedTensors results = inner(std::move(call));
    for (auto& [name, x] : results) x = fitting.arrange ? fitting.arrange(x, given) : x;
    return results;
  });
}

Node wrapped(Node node, const std::function<NamedTensors(const Function&, OpCall)>& around) {
  const auto wrap = [around](Function& inner) { inner = std::bind_front(around, inner); };
  const auto wrap_each = [wrap](Mistakes all) {
    for (Mistake& mistake : all) wrap(mistake.outcome);
    return all;
  };
  wrap(node.run);
  wrap(node.formula);
  node.mistakes = wrap_each(node.mistakes);
  node.entry_mistakes = [=, list = node.entry_mistakes](OpCall call, const NamedTensors& dumped) {
    return wrap_each(list(std::move(call), dumped));
  };
  return node;
}

Node own_node(Inputs inputs, const Compute& compute, const Stddev& stddev) {
  Node node;
  node.inputs = std::move(inputs);
  node.run = own_mistake("", "", compute).outcome;
  if (!stddev) return node;
  node.formula = [=](const OpCall& call) {
    const Tensor result = compute(call);
    return NamedTensors{{"out", result}, {stddev_of("out"), stddev(call, result)}};
  };
  return node;
}

Mistake own_mistake(std::string cause, std::string claim, const Compute& compute) {
  return {std::move(cause), std::move(claim), [=](const OpCall& call) {
            return NamedTensors{{"out", compute(call)}};
          }};
}

Node moved(NodeId x, const std::function<Tensor(const Tensor&)>& move) {
  Node node = own_node({{"x", x}}, [=](const OpCall& in) { return move(in["x"]); });
  node.has_constants = false;
  return node;
}

Tensor rounded(const Tensor& x, const Rounding& precision, double count) {
  return pointwise([=](double value) { return precision.error_stddev(value, count); }, x);
}

}  // namespace goldshard::replay
