// y = h w + b with h = (x - mean) r. RMS norm has neither the mean nor b.

#include <algorithm>
#include <cmath>

#include "compare/replay/parts.hpp"
#include "core/text.hpp"
#include "judge/statistics/mismatch.hpp"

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
Tensor with_statistic(const Tensor& error_stddev, const Tensor& size) {
  return hypot(error_stddev,
               times(size, 0x1p-24 * std::sqrt(static_cast<double>(size.size(-1)) / 6)));
}

Tensor affine(const Tensor& h, const Values& in) {
  const Tensor y = times(h, in[1]);
  return in.size() > 2 ? plus(y, in[2]) : y;
}

// Its inputs are x, w and perhaps b.
Node forward(const Step& step, const Norm& norm, std::vector<NodeId> inputs) {
  const auto compute = [=](const Values& in) { return affine(norm(in[0]).h, in); };
  const auto error_stddev = [=, precision = step.precision](const Operands& at) {
    const Tensor size = times(norm(at.values[0]).size, at.values[1]);
    // x, the mean square, r, h, and the product with w.
    const Tensor own = hypot(rounded(size, precision, 5), rounded(at.result, precision));
    // The mean's terms are far larger than it is, and its error shifts h even where h is 0.
    const Tensor shift = rounded(at.values[1], bounds::operation, norm.centers ? 1 : 0);
    return with_statistic(hypot(own, shift), size);
  };
  const Mistake epsilon{cause::epsilon, text("the norm's epsilon is {}, and not ", brief(norm.eps)),
                        [=](const Values& in, const Share& share) {
                          return affine(Norm{norm.centers, share.epsilon}(in[0]).h, in);
                        }};
  return {std::move(inputs), compute, error_stddev, {epsilon}, Role::layer};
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
  const auto error_stddev = [=, precision = step.precision](const Operands& at) {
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
    // g is stored before r multiplies it, and in f16 it may be subnormal there.
    const Tensor underflow = times(x.r, precision.error_stddev(0));
    return with_statistic(hypot(rounded(size, precision, 6), underflow), size);
  };
  return {std::move(inputs), compute, error_stddev};
}

// Σ dy h. Its inputs are dy and x. Backward may find h from a mean and an r that were stored.
Node gain_gradient(const Step& step, const Norm& norm, std::vector<NodeId> inputs,
                   std::int64_t parts) {
  Node node = token_sum(
      step, std::move(inputs), [=](const Values& in) { return times(in[0], norm(in[1]).h); },
      parts);
  if (!norm.centers) return node;
  node.error_stddev = [=, of_sum = node.error_stddev, p = step.precision](const Operands& at) {
    const Tensor sizes = as_matrix(times(at.values[0], norm(at.values[1]).size));
    return hypot(of_sum(at),
                 rounded(reshape(term_norms(ones({1, sizes.size(0)}), sizes), {-1}), p, 3));
  };
  return node;
}

// Every input of the node has the features as its last axis.
Node with_local_statistic(Node node, graph::Features features) {
  features.is_split = true;
  const auto by_shard = [=, right = node.compute](const Values& in, const Share& share) {
    Values shards;
    for (int index = 0; index < share.layout.tp; ++index) {
      const Range own = features.held(share.layout, share.peer(Axis::tensor, index).rank).front();
      Values part;
      for (const Tensor& x : in) part.push_back(slice(x, -1, own));
      if (own.size() > 0) shards.push_back(right(part));
    }
    return concatenate(shards, -1);
  };
  node.mistakes.push_back({cause::local_statistic,
                           "the norm's statistics are taken over each rank's share of the features",
                           by_shard});
  return node;
}

NodeId one_plus(Step& step, NodeId weight) {
  const Mistake plain{cause::missing_offset, "the norm's gain is its weight, and not 1 + weight",
                      [](const Values& in, const Share&) { return in[0]; }};
  return step.add({{weight}, [](const Values& in) { return plus(in[0], ones({})); }, {}, {plain}});
}

}  // namespace

Replayed replay(Step& step, const Site& site, const graph::Norm& op) {
  const Norm norm{op.kind == graph::Norm::Kind::layer, op.eps};
  const graph::Features& features = site.call.features;
  const bool by_head = features.form != graph::Form::flat;
  const NodeId x = site.inputs[0];
  NodeIds inputs = step.with_weights(x, site.call);
  if (op.kind == graph::Norm::Kind::offset_rms) inputs[1] = one_plus(step, inputs[1]);
  const Node y = forward(step, norm, inputs);

  const Setting& setting = step.setting;
  const std::int64_t parts = setting.token_parts * (by_head ? setting.feature_parts : 1) + 4;
  return {step.add(by_head ? y : with_local_statistic(y, features)), [=, &step](NodeId dy) {
            const auto set = [&](int i, const Node& sum) {
              step.set_gradient(site.call.weights[i], with_token_mistakes(step, sum, site.call));
            };
            set(0, gain_gradient(step, norm, {dy, x}, parts));
            if (norm.centers)
              set(1, token_sum(
                         step, {dy}, [](const Values& in) { return in[0]; }, parts));
            const Node dx = input_gradient(step, norm, {dy, x, inputs[1]});
            const bool crosses_ranks = features.is_split && !by_head;
            return NodeIds{step.add(crosses_ranks ? with_local_statistic(dx, features) : dx)};
          }};
}

}  // namespace goldshard::replay
