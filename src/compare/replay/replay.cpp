#include "compare/replay/replay.hpp"

#include <algorithm>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>

#include "judge/statistics/arrays.hpp"

namespace goldshard::replay {
namespace {

constexpr int sample_count = 4;
// So few samples may understate one element's noise by about this much.
constexpr double sampling_margin = 2.5;

// A bit for each sample. The library's generator would take a quarter of a long replay's time, and
// MurmurHash3's last step is random enough.
Tensor coin_flips(const Shape& shape, NodeId node) {
  const auto mixed = [](std::uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6bU;
    x = (x ^ x >> 13) * 0xc2b2ae35U;
    return x ^ x >> 16;
  };
  const Fresh<float> flips = allocate<float>(shape);
  parallel_for(numel(shape), elementwise_grain,
               [=, out = flips.data, key = mixed(node)](Range range) {
                 for (std::int64_t i = range.begin; i < range.end; ++i)
                   out[i] = static_cast<float>(static_cast<int>(
                       mixed(mixed(static_cast<std::uint32_t>(i)) + key) >> (32 - sample_count)));
               });
  return flips.tensor;
}

// Moves each element of each sample up or down by its σ. With noise of a fixed size, a few
// samples measure a single dominant source exactly.
void perturb(Values& samples, const Tensor& value, const Tensor& error_stddev, NodeId node) {
  samples.resize(sample_count, value);
  const Tensor draws = coin_flips(value.shape(), node);
  for (int k = 0; k < sample_count; ++k) {
    const auto moved = [k](double x, double by, double draw) {
      return x + by * ((static_cast<int>(draw) >> k & 1) * 2 - 1);
    };
    samples[k] = pointwise(moved, samples[k], error_stddev, draws);
  }
}

// An element's samples may agree by chance, so its row and column vouch for it too.
Tensor scatter_of(const Values& samples, const Tensor& value) {
  Tensor scatter = zeros({});
  for (const Tensor& sample : samples) {
    const auto add = [](double x, double exact, double so_far) {
      return std::sqrt(square(so_far) + square(x - exact) / sample_count);
    };
    scatter = pointwise(add, sample, value, scatter);
  }
  return maximum(scatter, typical_size(scatter));
}

bool is_within(double size, double limit) {
  return size <= limit && std::isfinite(limit);
}

// Noise that has overflowed leaves nothing known, and must not count as none.
Tensor or_infinite(const Tensor& error_stddev) {
  return pointwise([](double x) { return std::isnan(x) ? HUGE_VAL : x; }, error_stddev);
}

}  // namespace

Tensor overlay(const Observation& observed, const Tensor& computed) {
  if (!observed.covered) return observed.value;
  return pointwise([](double own, double dumped, double has) { return has != 0 ? dumped : own; },
                   computed, observed.value, *observed.covered);
}

Replay::Replay(const Graph& graph, const std::vector<const Label*>& labels, DType dtype, double cut)
    : graph_(graph),
      dtype_(dtype),
      cut_(cut),
      uses_(graph.nodes.size()),
      estimates_(graph.nodes.size()) {
  for (const Label* label : labels) {
    uses_[label->node].needed = uses_[label->node].judged = true;
    for (const Alternative& other : label->alternatives)
      note_reads(label->node, graph.nodes[other.node]);
  }
  for (auto id = static_cast<NodeId>(uses_.size()) - 1; id >= 0; --id) {
    if (uses_[id].needed) note_reads(id, graph.nodes[id]);
  }
}

void Replay::note_reads(NodeId reader, const Node& node) {
  for (const NodeId input : node.inputs) {
    Use& use = uses_[input];
    use.needed = true;
    use.stddev_is_read |= node.reads_stddevs;
    use.last_reader = std::max(use.last_reader, reader);
    if (node.role != Role::update) use.last_sampler = std::max(use.last_sampler, reader);
    uses_[reader].reads.push_back(input);
  }
}

Values Replay::inputs_of(NodeId node) const {
  Values values;
  for (const NodeId input : graph_.nodes[node].inputs) {
    const Estimate& from = estimates_[input];
    values.push_back(from.is_packed ? cast(from.value, DType::f32) : from.value);
  }
  return values;
}

// The samples lack the node's own rounding, and the σ is that alone.
Replay::Estimate Replay::evaluate(NodeId id) const {
  const Node& node = graph_.nodes[id];
  const Values values = inputs_of(id);
  Estimate result{node.compute(values)};
  Values error_stddevs;
  bool sampled = false;
  for (const NodeId input : node.inputs) {
    error_stddevs.push_back(estimates_[input].error_stddev);
    sampled |= !estimates_[input].samples.empty() && node.role != Role::update;
    result.cancels |= node.role == Role::update && estimates_[input].cancels;
    result.undumped_layers = std::max(result.undumped_layers, estimates_[input].undumped_layers);
  }
  if (node.error_stddev)
    result.error_stddev = node.error_stddev({values, error_stddevs, result.value});
  if (node.grant) {
    result.grant = node.grant({values, error_stddevs, result.value});
    result.error_stddev = hypot(result.error_stddev, result.grant->error_stddev);
  }
  for (int k = 0; sampled && k < sample_count; ++k) {
    Values noisy;
    for (const NodeId input : node.inputs) {
      const Estimate& from = estimates_[input];
      noisy.push_back(from.samples.empty() ? values[noisy.size()] : from.samples[k]);
    }
    result.samples.push_back(node.compute(noisy));
  }
  return result;
}

Prediction Replay::expectation(NodeId id, const Estimate& estimate) const {
  const Tensor value = floats(estimate.value, estimate.value.shape());
  const Tensor own = broadcast_to(or_infinite(estimate.error_stddev), value.shape());
  // Attention has up to four products in a row that are never dumped.
  const int products = estimate.samples.empty() ? 1 : 4 + 2 * estimate.undumped_layers;
  // Constants are rounded once for all elements. In the update, so is nearly everything.
  const double drift =
      graph_.nodes[id].role == Role::update
          ? HUGE_VAL
          : bounds::shared_roundings * computing_in(dtype_).unit + products * 2 * cut_;
  // Up to about this size, zeros would pass. The update only passes that on from the gradient.
  const bool cancels = graph_.nodes[id].role == Role::update
                           ? estimate.cancels
                           : is_within(norm(value), 4 * norm(own));
  if (estimate.samples.empty())
    return {{value, own, own, {}, drift}, false, estimate.undumped_layers, cancels, estimate.grant};
  const Tensor scatter = or_infinite(scatter_of(estimate.samples, value));
  return {{value, hypot(own, scatter), hypot(own, times(scatter, sampling_margin)), {}, drift},
          true,
          estimate.undumped_layers,
          cancels,
          estimate.grant};
}

Prediction Replay::expect(NodeId alternative) const {
  return expectation(alternative, evaluate(alternative));
}

void Replay::adopt(NodeId id, Estimate& estimate, const Observation& observed) const {
  estimate.value = overlay(observed, estimate.value);
  if (!observed.covered) estimate = {observed.value};
  for (Tensor& sample : estimate.samples) sample = overlay(observed, sample);
  if (observed.stored == DType::f32) return;

  // The run went on with more digits than the dump has. If it was stored in the run's own dtype,
  // the next node's σ allows for that already.
  const auto lost = [&] { return rounded(estimate.value, computing_in(observed.stored)); };
  if (uses_[id].stddev_is_read) estimate.error_stddev = hypot(lost(), estimate.error_stddev);
  if (observed.stored != dtype_ && uses_[id].last_sampler > id)
    perturb(estimate.samples, estimate.value, lost(), -id);
}

void Replay::step(NodeId id, const Judge& judge) {
  const Node& node = graph_.nodes[id];
  const Use& use = uses_[id];
  Estimate estimate = evaluate(id);
  std::optional<Observation> observed;
  Tensor error_stddev = zeros({});
  bool cancels = false;
  if (use.judged || use.stddev_is_read) {
    const Prediction expected = expectation(id, estimate);
    estimates_[id] = estimate;  // An alternative may read the node itself.
    if (use.judged) observed = judge(id, expected);
    estimates_[id] = {};
    if (use.stddev_is_read) error_stddev = expected.peak;
    cancels = expected.cancels;
  }
  if (use.last_reader < id) return;

  const bool all_dumped = observed && !observed->covered;
  const bool is_exact = !node.error_stddev || (node.only_amplifies && estimate.samples.empty());
  if (!is_exact && use.last_sampler > id && !all_dumped)
    perturb(estimate.samples, estimate.value, estimate.error_stddev, id);
  estimate.error_stddev = error_stddev;
  estimate.undumped_layers += node.role == Role::layer ? 1 : 0;
  if (observed) adopt(id, estimate, *observed);
  estimate.cancels = cancels;
  estimate.grant.reset();
  estimate.is_packed = all_dumped && fits_in(estimate.value, observed->stored);
  if (estimate.is_packed) estimate.value = cast(estimate.value, observed->stored);
  estimates_[id] = std::move(estimate);
}

void Replay::run(const Judge& judge) {
  for (NodeId id = 0; id < std::ssize(uses_); ++id) {
    if (!uses_[id].needed) continue;
    step(id, judge);
    uses_[id].reads.push_back(id);
    for (const NodeId input : uses_[id].reads) {
      if (uses_[input].last_sampler <= id) estimates_[input].samples.clear();
      if (uses_[input].last_reader <= id) estimates_[input] = {};
    }
  }
}

}  // namespace goldshard::replay
