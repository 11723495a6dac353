// Sums of many terms: matrix products, and sums over tokens.

#include <goldshard/tensor/reductions.hpp>

#include "verify/replay/parts.hpp"

namespace goldshard::replay {

Tensor Product::operator()(const Values& in) const {
  const auto [a, b, bias, scale] = factors(in);
  Tensor y = times(matmul(cast(a, DType::f32), cast(b, DType::f32)), scale);
  if (bias) y = plus(y, *bias);
  return arrange ? arrange(y, in) : y;
}

Node Product::node(const Step& step, std::vector<NodeId> inputs) const {
  const auto error_stddev = [*this, precision = step.precision](const Operands& at) {
    const auto [a, b, bias, scale] = factors(at.values);
    Tensor terms = times(term_norms(a, b), scale);
    if (bias) terms = hypot(terms, *bias);
    return sum_stddev(at.result, arrange ? arrange(terms, at.values) : terms, {a.size(-1), parts},
                      precision);
  };
  return {std::move(inputs), *this, error_stddev};
}

Node token_sum(const Step& step, std::vector<NodeId> inputs,
               const std::function<Tensor(const Values&)>& term, std::int64_t parts) {
  const auto factors = [term](const Values& in) {
    const Tensor terms = as_matrix(term(in));
    return Product::Factors{ones({1, terms.size(0)}), terms};
  };
  const auto as_vector = [](const Tensor& y, const Values&) { return reshape(y, {-1}); };
  return Product{factors, as_vector, parts}.node(step, std::move(inputs));
}

Node with_token_mistakes(const Step& step, Node node, const graph::Call& call) {
  const std::string activation = call.name + ".output";
  const auto add = [&](const std::string& claim, const std::vector<int>& axes) {
    node.mistakes.push_back(
        {"missing-reduce", claim, [=, right = node.compute](Values in, const Share& share) {
           for (const int axis : axes) in[0] = only(in[0], axis, share.held(activation, axis));
           return right(in);
         }});
  };
  const Layout& layout = step.setting.layout;
  if (layout.dp > 1) add("the gradient is not reduced over the data-parallel ranks", {0});
  if (layout.tp == 1) return node;
  if (call.features.form != graph::Form::flat) {
    add("the gradient is not reduced over the ranks that share the heads", {call.features.axis()});
  } else if (layout.sequence_parallel) {
    add("the gradient is not reduced over the ranks that share the sequence", {1});
    if (layout.dp > 1) add("the gradient is summed over the rank's own tokens only", {0, 1});
  }
  return node;
}

}  // namespace goldshard::replay
