// Parameters' gradients, which are sums over the tokens of all ranks.

#include <algorithm>
#include <cmath>

#include "compare/replay/means.hpp"
#include "compare/replay/parts.hpp"

namespace goldshard::replay {

Grant added_narrowly(const Tensor& sums, const Tensor& terms, const std::vector<std::int64_t>& rows,
                     const Rounding& precision, double (*roundings)(std::int64_t tokens)) {
  const Tensor held = floats(terms, terms.shape());
  const std::int64_t width = terms.size(-1);
  std::vector<double> running(sums.numel());
  std::vector<double> of_running(sums.numel());  // These two are sums of squares.
  std::vector<double> of_terms(sums.numel());
  std::vector<std::int64_t> tokens(sums.numel() / width);
  const float* term = data_of<float>(held);
  for (const std::int64_t row : rows) {
    ++tokens[row];
    for (std::int64_t i = row * width; i < (row + 1) * width; ++i, ++term) {
      of_terms[i] += square(*term);
      of_running[i] += square(running[i] += *term);
    }
  }
  std::vector<double> counts;
  counts.reserve(tokens.size());
  for (const std::int64_t count : tokens) counts.push_back(roundings(count));
  const auto by_row = [&](const auto& values) {
    return cast(Tensor::from_vector(with_size(sums.shape(), -1, 1), values), DType::f32);
  };
  const auto root = [&](const std::vector<double>& squares) {
    return cast(sqrt(Tensor(sums.shape(), squares, DType::f64)), DType::f32);
  };
  // In any order, a running sum is the result plus a random walk. In the tokens' own order, it may
  // stray far from both.
  const auto stddev = [=](double sum, double walk, double usual, double in_order, double added,
                          double count) {
    const double size = std::max(in_quadrature(sum, std::max(walk, usual)),
                                 in_order * std::sqrt(3 / std::max(added, 1.0)));
    return precision.error_stddev(size, count);
  };
  const Tensor walks = root(of_terms);
  return {pointwise(stddev, sums, walks, row_rms(sums), root(of_running), by_row(tokens),
                    by_row(counts)),
          maximum(abs(sums), walks)};
}

void grant_narrow_token_sum(const Step& step, Node& node, const Compute& terms) {
  node.grant = [=, precision = step.precision](const OpCall& in, const Tensor& result) {
    const Tensor all = as_matrix(terms(in));
    std::vector<std::int64_t> rows(all.size(0));
    if (in.has("experts")) {
      const auto last = static_cast<double>(result.size(0) - 1);
      const auto valid = [=](double id) { return id >= 0 && id <= last ? std::floor(id) : 0; };
      rows = cast(pointwise(valid, in["experts"]), DType::i64).to_vector<std::int64_t>();
    }
    // The running sum's mean square is a third of the final one's.
    return added_narrowly(result, all, rows, precision, [](std::int64_t tokens) {
      const auto most = bounds::narrow_vector_gradient_tokens;
      return static_cast<double>(std::min(tokens, most)) / 3;
    });
  };
}

void add_token_mistakes(const Step& step, Node& node, const graph::Call& call) {
  // Its inputs that are gradients, and the tensors that they are of. A tied table has two.
  std::map<std::string, std::string> gradients{
      {upstream_name, call.is<graph::Attention>() ? call.traced_as : call.name + ".output"}};
  if (node.inputs.contains("logits.grad")) gradients["logits.grad"] = "logits";
  for (const Means& means : likely_means(step.setting)) {
    const auto edit = [=, &setting = step.setting](OpCall& in) {
      const Tensor weights =
          means.factors(setting.golden("labels")) / static_cast<double>(means.parts.size());
      for (const auto& [input, of] : gradients) in.inputs[input] = by_sample(in[input], weights);
    };
    node.add_mistake(cause::mean_of_means, means.averaged(), edit).is_local = true;
  }
  const auto add = [&](const std::string& claim, const std::vector<int>& axes) {
    node.add_mistake(cause::missing_reduce, claim, [=](OpCall& in) {
      for (const auto& [input, of] : gradients) {
        for (const int axis : axes) keep_own(in, input, axis, of);
      }
    });
  };
  const Layout& layout = step.setting.layout;
  if (layout.dp > 1) add("the gradient is not reduced over the data-parallel ranks", {0});
  if (layout.cp > 1) {
    const int axis = call.features.position_axis();
    add("the gradient is not reduced over the context-parallel ranks", {axis});
    if (layout.dp > 1) add("the gradient is summed over the rank's own tokens only", {0, axis});
  }
  if (layout.tp == 1) return;
  if (call.features.form != graph::Form::flat) {
    add("the gradient is not reduced over the ranks that share the heads", {call.features.axis()});
  } else if (layout.sequence_parallel) {
    add("the gradient is not reduced over the ranks that share the sequence", {1});
    if (layout.dp > 1 && layout.cp == 1)
      add("the gradient is summed over the rank's own tokens only", {0, 1});
  }
}

}  // namespace goldshard::replay
