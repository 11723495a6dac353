// y = h w + b with h = (x - mean) r. RMS norm has neither the mean nor b.

#include <algorithm>
#include <cmath>

#include "verify/replay/parts.hpp"

namespace goldshard::replay {
namespace {

struct Normalized {
  Tensor r;
  Tensor h;
  // The size of what is rounded on the way to h: the mean may be far larger than x - mean.
  Tensor size;
};

struct Norm {
  bool centers;
  double eps;

  [[nodiscard]] Tensor mean_of(const Tensor& x) const { return centers ? row_mean(x) : zeros({}); }

  [[nodiscard]] Normalized operator()(const Tensor& x) const {
    const Tensor mean = mean_of(x);
    const Tensor centered = plus(x, times(mean, -1));
    const Tensor r =
        pointwise([this](double rms) { return 1 / std::sqrt(rms * rms + eps); }, row_rms(centered));
    const Tensor h = times(centered, r);
    return {r, h, hypot(h, times(r, mean))};
  }
};

// A row's statistic is itself a sum, and every element of the row shares its error.
Tensor with_statistic(const Tensor& spread, const Tensor& size) {
  return hypot(spread, times(size, 0x1p-24 * std::sqrt(static_cast<double>(size.size(-1)) / 6)));
}

Tensor affine(const Tensor& h, const Values& in) {
  const Tensor y = times(h, in[1]);
  return in.size() > 2 ? plus(y, in[2]) : y;
}

// Its inputs are x, w and perhaps b.
Node forward(const Step& step, const Norm& norm, std::vector<NodeId> inputs) {
  const auto compute = [=](const Values& in) { return affine(norm(in[0]).h, in); };
  const auto spread = [=, precision = step.precision](const Operands& at) {
    const Tensor size = times(norm(at.values[0]).size, at.values[1]);
    // x, the mean square, r, h, and the product with w.
    const Tensor own = hypot(rounded(size, precision, 5), rounded(at.result, precision));
    // The mean's terms are far larger than it is, and its error shifts h even where h is 0.
    const Tensor shift = rounded(at.values[1], bounds::operation, norm.centers ? 1 : 0);
    return with_statistic(hypot(own, shift), size);
  };
  const auto by_shard = [=](const Values& in, const Share& share) {
    Values shards;
    for (const Tensor& x : split(in[0], 2, balanced_sizes(in[0].size(2), share.layout.tp)))
      shards.push_back(norm(x).h);
    return affine(concatenate(shards, 2), in);
  };
  const Mistake local{"local-statistic",
                      "the norm's statistics are taken over each rank's share of the features",
                      by_shard};
  return {std::move(inputs), compute, spread, {local}, Role::layer};
}

// dx = r (g - mean(g) - h mean(g h)) with g = dy w. Its inputs are dy, x and w.
Node input_gradient(const Step& step, const Norm& norm, std::vector<NodeId> inputs) {
  const auto compute = [=](const Values& in) {
    const Normalized x = norm(in[1]);
    const Tensor g = times(in[0], in[2]);
    return pointwise([](double gi, double h, double r, double mean_g,
                        double mean_gh) { return r * (gi - mean_g - h * mean_gh); },
                     g, x.h, x.r, norm.mean_of(g), row_mean(times(g, x.h)));
  };
  const auto spread = [=, precision = step.precision](const Operands& at) {
    const Normalized x = norm(at.values[1]);
    const Tensor g = times(at.values[0], at.values[2]);
    // A mean is as uncertain as its terms, even if they cancel.
    const auto size_of_mean = [&](const Tensor& terms) {
      return hypot(row_mean(terms),
                   times(row_rms(terms), 1 / std::sqrt(static_cast<double>(g.size(-1)))));
    };
    const Tensor size = pointwise(
        [](double gi, double h, double r, double mean_g, double mean_gh) {
          return r * in_quadrature(gi, mean_g, 2 * h * mean_gh);  // r is in this term three times.
        },
        g, x.size, x.r, size_of_mean(g), size_of_mean(times(g, x.size)));
    return with_statistic(rounded(size, precision, 6), size);
  };
  return {std::move(inputs), compute, spread};
}

}  // namespace

Part normalization(Step& step, const std::string& name, NodeId x) {
  const Norm norm{step.weights.contains(name + ".bias"), step.setting.config.norm_eps};
  const NodeId weight = step.weights.at(name + ".weight");
  std::vector<NodeId> inputs{step.label(x, name + ".input"), weight};
  if (norm.centers) inputs.push_back(step.weights.at(name + ".bias"));
  const NodeId y = step.label(step.add(forward(step, norm, inputs)), name + ".output");

  const std::int64_t parts =
      step.setting.token_parts + 4 +
      (norm.centers ? std::min(step.setting.tokens, bounds::narrow_norm_gradient_tokens) : 0);
  return {y, [=, &step](NodeId dy) {
            step.label(dy, name + ".output.grad");
            const auto set = [&](const char* kind, const std::function<Tensor(const Values&)>& f) {
              const Node sum = token_sum(step, {dy, x}, f, parts);
              step.set_gradient(name + kind, with_token_mistakes(step, sum, name + ".output"));
            };
            set(".weight", [=](const Values& in) { return times(in[0], norm(in[1]).h); });
            if (norm.centers) set(".bias", [](const Values& in) { return in[0]; });
            return step.add(input_gradient(step, norm, {dy, x, weight}));
          }};
}

}  // namespace goldshard::replay
