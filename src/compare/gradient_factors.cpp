#include "compare/gradient_factors.hpp"

#include <cmath>
#include <utility>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "compare/replay/means.hpp"
#include "core/text.hpp"
#include "judge/statistics/arrays.hpp"
#include "judge/statistics/mismatch.hpp"

namespace goldshard {
namespace {

using replay::by_sample;

bool is_activation_gradient(const std::string& name) {
  return name.ends_with(".grad") && !graph::parameter_of(name);
}

Tensor of_samples(const Tensor& factors, const Slice& part) {
  return slice(factors, Slice(factors.shape()).with(0, part.ranges(0)));
}

struct Reading {
  Tensor factors;
  std::string meaning;
  double distance = 0;
};

// The simplest come first.
std::vector<Reading> readings_of(const replay::Setting& setting, const Tensor& labels) {
  const Layout& layout = setting.layout;
  std::vector<Reading> all{{ones({labels.size(0)}), ""}};
  if (layout.dp > 1) all.push_back({all[0].factors * layout.dp, "each rank's own mean"});
  if (layout.cp > 1) all.push_back({all[0].factors * layout.replicas(), "each rank's own mean"});
  for (const replay::Means& means : replay::likely_means(setting)) {
    const Tensor factors = means.factors(labels);
    const int count = means.micro_batches;
    all.push_back({factors / count, count == 1
                                        ? "each rank's own mean"
                                        : text("each micro-batch's own mean, divided by ", count)});
    if (count > 1 && count == layout.micro_batches)
      all.push_back({factors, "each micro-batch's own mean"});
  }
  return all;
}

}  // namespace

void GradientFactors::learn(const std::string& name, const replay::Prediction& right,
                            const GoldenFolder& golden, const Dump& dump,
                            const replay::Setting& setting) {
  if (!is_activation_gradient(name) || std::exchange(is_known_, true)) return;
  std::vector<Reading> readings = readings_of(setting, golden.batch().labels);
  for (const Piece& piece : dump.pieces(name)) {
    if (!piece.misfit.empty()) continue;
    const std::optional<Tensor> padding = golden.padding(piece.name, piece.slice);
    const Tensor actual = without(padding, cast(dump.read(piece), DType::f32));
    const Tensor wanted = without(padding, slice(right.value, piece.slice));
    for (Reading& reading : readings) {
      reading.distance += arrays::square(
          arrays::norm(actual - by_sample(wanted, of_samples(reading.factors, piece.slice))));
    }
  }
  // A tensor that is wrong anyway comes a little closer under some reading or other. So does one
  // whose samples have errors of their own, from layers that were not dumped.
  const double closer = right.inherits_noise ? 0.5 : 0.99;
  const Reading* best = readings.data();
  for (const Reading& reading : readings) {
    if (reading.distance < closer * best->distance && 2 * reading.distance < readings[0].distance)
      best = &reading;
  }
  if (right.inherits_noise && 10 * best->distance > arrays::square(arrays::norm(right.value)))
    open_ = readings.size();
  if (reading_) best = &readings.at(*reading_);
  factors_ = best->factors;
  meaning_ = best->meaning;
}

bool GradientFactors::applies_to(const std::string& name) const {
  return !meaning_.empty() && is_activation_gradient(name);
}

Tensor GradientFactors::undo(const std::string& name, const Slice& part,
                             const Tensor& values) const {
  return applies_to(name) ? by_sample(values, 1 / of_samples(factors_, part))
                          : cast(values, DType::f32);
}

}  // namespace goldshard
