// Rotary embeddings: scale · (x · cos + partner(x) · sin), where each feature has an angle and a
// partner in its head.
#include <cmath>

#include "compare/replay/context.hpp"
#include "compare/replay/parts.hpp"
#include "core/text.hpp"

namespace goldshard::replay {
namespace {

enum class Pairing { halves, neighbours };

struct Rotation {
  const graph::Rope& rope;
  const ModelInput& batch;
  std::int64_t head_dim;
  double sign;
  DType frequency_dtype = DType::f32;
  std::optional<Tensor> wrong_positions = {};

  // `f(x, partner, angle, scale)` of each element.
  template <class F>
  [[nodiscard]] Tensor map(const Tensor& x, Pairing pairing, F f) const {
    const auto frequencies =
        cast(rope.frequencies(batch.last_position >= rope.long_from), frequency_dtype).to_vector();
    const std::int64_t pairs = std::ssize(frequencies);
    const std::int64_t apart = pairing == Pairing::halves ? pairs : 1;
    const Shape features{x.size(2)};
    std::vector<double> speeds(x.size(2));
    std::vector<double> scales(x.size(2), 1);
    std::vector<std::int64_t> partners(x.size(2));
    for (std::int64_t i = 0; i < x.size(2); ++i) {
      const std::int64_t j = i % head_dim;
      partners[i] = i;
      if (j >= 2 * pairs) continue;
      const bool leads = j / apart % 2 == 0;
      speeds[i] =
          frequencies[pairing == Pairing::halves ? j % pairs : j / 2] * (leads ? -sign : sign);
      scales[i] = rope.scale;
      partners[i] += leads ? apart : -apart;
    }
    const Tensor positions =
        broadcast_to(unsqueeze(wrong_positions.value_or(batch.positions), -1), x.shape());
    return pointwise(f, x, take(x, 2, Tensor::from_vector(features, partners)),
                     times(positions, Tensor(features, speeds)), Tensor(features, scales));
  }

  [[nodiscard]] Tensor operator()(const Tensor& x, Pairing pairing) const {
    return map(x, pairing, [](double a, double b, double t, double scale) {
      return scale * (a * std::cos(t) + b * std::sin(t));
    });
  }
};

}  // namespace

NodeId rotate(Step& step, NodeId x, const graph::Rope& rope, std::int64_t head_dim, double sign) {
  const Rotation rotation{rope, step.setting.batch, head_dim, sign};
  const auto error_stddev = [=, p = step.precision](const Operands& at) {
    return rotation.map(
        at.values[0], Pairing::halves, [=](double a, double b, double t, double by) {
          const double size = by * in_quadrature(a, b);
          return in_quadrature(p.error_stddev(size, 2), size * bounds::operation.error_stddev(t));
        });
  };
  const Mistake interleaved{
      cause::rotary_pairs, "rotary embeddings turn neighbouring features, and not i with i + D/2",
      [=](const Values& in, const Share&) { return rotation(in[0], Pairing::neighbours); }};
  const auto compute = [=](const Values& in) { return rotation(in[0], Pairing::halves); };
  Node node{{x}, compute, error_stddev, {interleaved}};
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Rotation coarse{rope, step.setting.batch, head_dim, sign, dtype};
    node.mistakes.push_back(
        {cause::rotary_precision, text("the rotary frequencies are rounded to ", dtype),
         [=](const Values& in, const Share&) { return coarse(in[0], Pairing::halves); }});
  }
  for (const auto& [places, words] : local_numberings(step.setting)) {
    const Rotation local{rope, step.setting.batch, head_dim, sign, DType::f32, places};
    node.mistakes.push_back(
        {cause::local_positions, "each context rank counts its positions " + words,
         [=](const Values& in, const Share&) { return local(in[0], Pairing::halves); }});
  }
  return step.add(node);
}

}  // namespace goldshard::replay
