// Sums of many terms: matrix products, and sums over tokens.

#include <algorithm>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "compare/replay/means.hpp"
#include "compare/replay/parts.hpp"
#include "judge/statistics/narrow.hpp"

namespace goldshard::replay {

Tensor Product::operator()(const Values& in) const {
  return by([](const Tensor& a, const Tensor& b) { return matmul(a, b); }, in);
}

Tensor Product::by(const Multiply& multiply, const Values& in) const {
  const auto [a, b, bias, scale] = factors(in);
  Tensor y = times(multiply(cast(a, DType::f32), cast(b, DType::f32)), scale);
  if (bias) y = plus(y, *bias);
  return arrange ? arrange(y, in) : y;
}

Node Product::node(const Step& step, std::vector<NodeId> inputs) const {
  const auto error_stddev = [*this, precision = step.precision,
                             &setting = step.setting](const Operands& at) {
    const auto [a, b, bias, scale] = factors(at.values);
    Tensor terms = times(term_norms(a, b), scale);
    if (bias) terms = hypot(terms, *bias);
    if (setting.recipe.dtype == DType::f16 && a.size(-1) > 0) {
      // A subnormal factor is rounded as coarsely as the least normal one.
      const Tensor others =
          hypot(broadcast_to(row_rms(a), terms.shape()), transpose(row_rms(transpose(b))));
      terms = hypot(
          terms, times(others, scale * std::sqrt(a.size(-1)) * precision.floor / precision.unit));
    }
    const SumForm form{a.size(-1), parts + setting.narrow_parts(a.size(-1)),
                       std::abs(scale) * (largest(a) + largest(b)), setting.narrow_operands()};
    return sum_stddev(at.result, arrange ? arrange(terms, at.values) : terms, form, precision);
  };
  return {std::move(inputs), *this, error_stddev, narrow_mistakes(step.setting.recipe.dtype)};
}

std::vector<Mistake> Product::narrow_mistakes(DType dtype) const {
  std::vector<Mistake> all;
  for (const NarrowOperands& narrow : NarrowOperands::likely_for(dtype)) {
    const Multiply multiply = [=](const Tensor& a, const Tensor& b) {
      return matmul(narrow.apply(a), narrow.apply(b));
    };
    all.push_back({narrow.cause, narrow.claim,
                   [*this, multiply](const Values& in, const Share&) { return by(multiply, in); },
                   true});
  }
  for (const NarrowAccumulator narrow : NarrowAccumulator::likely_for(dtype)) {
    const Multiply multiply = [=](const Tensor& a, const Tensor& b) {
      constexpr std::int64_t most_steps = std::int64_t{1} << 31;  // About ten seconds.
      return a.numel() * b.size(-1) > most_steps ? matmul(a, b) : narrow.matmul(a, b);
    };
    all.push_back({cause::narrow_accumulator, narrow.claim("the products"),
                   [*this, multiply](const Values& in, const Share&) { return by(multiply, in); },
                   true});
  }
  return all;
}

Node token_sum(const Step& step, std::vector<NodeId> inputs,
               const std::function<Tensor(const Values&)>& term, std::int64_t parts) {
  const auto factors = [term](const Values& in) {
    const Tensor terms = as_matrix(term(in));
    return Product::Factors{ones({1, terms.size(0)}), terms};
  };
  const auto as_vector = [](const Tensor& y, const Values&) { return reshape(y, {-1}); };
  Node node = Product{factors, as_vector, parts}.node(step, std::move(inputs));
  const std::int64_t tokens =
      std::min(step.setting.batch.ids.numel(), bounds::narrow_vector_gradient_tokens);
  node.grant = [=, precision = step.precision](const Operands& at) {
    // The running sum's mean square is a third of the final one's.
    return added_narrowly(at.result, as_matrix(term(at.values)), tokens / 3, precision);
  };
  return node;
}

Grant added_narrowly(const Tensor& sums, const Tensor& terms, std::int64_t parts,
                     const Rounding& precision) {
  const Tensor norms = reshape(term_norms(ones({1, terms.size(0)}), terms), sums.shape());
  // In the tokens' own order, the running sum may stray far from both.
  std::vector<double> running(sums.numel());
  std::vector<double> squares(sums.numel());
  const Tensor held = floats(terms, terms.shape());
  const float* term = data_of<float>(held);
  for (std::int64_t token = 0; token < terms.size(0); ++token) {
    for (std::size_t i = 0; i < running.size(); ++i) squares[i] += square(running[i] += *term++);
  }
  for (double& each : squares) each = std::sqrt(3 * each / static_cast<double>(terms.size(0)));
  const Tensor size =
      maximum(hypot(sums, maximum(norms, typical_size(sums))), Tensor(sums.shape(), squares));
  return {rounded(size, precision, static_cast<double>(parts)), maximum(abs(sums), norms)};
}

void add_means_of_means(const Step& step, Node& node, const std::vector<int>& gradients) {
  for (const Means& means : likely_means(step.setting)) {
    const auto compute = [=, &setting = step.setting, right = node.compute](Values in,
                                                                            const Share&) {
      const Tensor weights =
          means.factors(setting.golden("labels")) / static_cast<double>(means.parts.size());
      for (const int i : gradients) in[i] = by_sample(in[i], weights);
      return right(in);
    };
    node.mistakes.push_back({cause::mean_of_means, means.averaged(), compute, true});
  }
}

Node with_token_mistakes(const Step& step, Node node, const graph::Call& call) {
  add_means_of_means(step, node, {0});
  const std::string activation = call.name + ".output";
  const auto add = [&](const std::string& claim, const std::vector<int>& axes) {
    node.mistakes.push_back(
        {cause::missing_reduce, claim, [=, right = node.compute](Values in, const Share& share) {
           for (const int axis : axes) in[0] = only(in[0], axis, share.held(activation, axis));
           return right(in);
         }});
  };
  const Layout& layout = step.setting.layout;
  if (layout.dp > 1) add("the gradient is not reduced over the data-parallel ranks", {0});
  if (layout.cp > 1) {
    const int axis = call.features.position_axis();
    add("the gradient is not reduced over the context-parallel ranks", {axis});
    if (layout.dp > 1) add("the gradient is summed over the rank's own tokens only", {0, axis});
  }
  if (layout.tp == 1) return node;
  if (call.features.form != graph::Form::flat) {
    add("the gradient is not reduced over the ranks that share the heads", {call.features.axis()});
  } else if (layout.sequence_parallel) {
    add("the gradient is not reduced over the ranks that share the sequence", {1});
    if (layout.dp > 1 && layout.cp == 1)
      add("the gradient is summed over the rank's own tokens only", {0, 1});
  }
  return node;
}

}  // namespace goldshard::replay
