// Predicts each tensor of a step from the nearest dumped ones upstream, so that only one node's
// rounding has to be allowed for. For each node in order:
//
// 1. Its formula gives the true value and its own σ.
// 2. If it was dumped, it is judged, and the dumped values take its place, right or wrong.
// 3. If it was not, nobody knows how it was rounded. So four samples go on in its place, each with
//    every element moved up or down by σ. Later nodes run on each sample too, and the scatter of
//    those results joins their σ.
//
// Say that a dump has a block's input and output only. The input is exact, the norm after it starts
// the samples, each further step adds its noise to them, and the output's σ is their scatter.

#include "compare/replay/replay.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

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
void perturb(std::vector<Tensor>& samples, const Tensor& value, const Tensor& error_stddev,
             NodeId node) {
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
Tensor scatter_of(const std::vector<Tensor>& samples, const Tensor& value) {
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

Replay::Replay(const StepGraph& graph, const std::vector<const Label*>& labels, DType dtype,
               double cut)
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
  for (const auto& [name, input] : node.inputs) {
    Use& use = uses_[input];
    use.needed = true;
    use.stddev_is_read |= node.inherited_share > 0;
    use.last_reader = std::max(use.last_reader, reader);
    if (node.role != Role::update) use.last_sampler = std::max(use.last_sampler, reader);
    uses_[reader].reads.push_back(input);
  }
}

OpCall Replay::call_of(NodeId node) const {
  return graph_.nodes[node].call_with([&](NodeId input) {
    const Estimate& from = estimates_[input];
    return from.is_packed ? cast(from.value, DType::f32) : from.value;
  });
}

// The samples lack the node's own rounding, and the σ is that alone.
Replay::Estimate Replay::evaluate(NodeId id) {
  const Node& node = graph_.nodes[id];
  OpCall call = call_of(id);
  Estimate result{};
  result.drift = node.has_constants ? bounds::shared_roundings * computing_in(dtype_).unit : 0;
  const bool is_sampled =
      node.role != Role::update &&
      std::any_of(node.inputs.begin(), node.inputs.end(), [&](const auto& input) {
        const Estimate& from = estimates_[input.second];
        return !from.samples.empty() &&
               (from.inherits_noise || !node.follows.contains(input.first));
      });
  result.inherits_noise = call.placement.is_sampled = is_sampled;
  for (const auto& [name, input] : node.inputs) {
    const Estimate& from = estimates_[input];
    const double share = node.follows.contains(name) && !is_sampled ? 1 : node.inherited_share;
    if (share > 0) call.placement.stddevs[name] = times(from.error_stddev, share);
    if (!from.samples.empty()) result.drift = std::max(result.drift, from.drift);
    result.cancels |= node.role == Role::update && from.cancels;
    result.undumped_layers = std::max(result.undumped_layers, from.undumped_layers);
  }
  if (last_.call != graph_.call_of(id)) {
    last_ = {};
    last_ = {graph_.call_of(id), (node.formula ? node.formula : node.run)(call)};
    for (int k = 0; is_sampled && k < sample_count; ++k) {
      OpCall noisy = call;
      for (const auto& [name, input] : node.inputs) {
        if (!estimates_[input].samples.empty()) noisy.inputs[name] = estimates_[input].samples[k];
      }
      last_.samples.push_back(node.run(noisy));
    }
  }
  const auto take = [](NamedTensors& results, const std::string& name) {
    return results.contains(name) ? results.extract(name).mapped() : zeros({});
  };
  result.value = take(last_.results, node.output);
  result.error_stddev = take(last_.results, stddev_of(node.output));
  result.in_all = take(last_.results, in_all_of(node.output));
  for (NamedTensors& sample : last_.samples) result.samples.push_back(take(sample, node.output));
  if (!node.first_of_call) last_ = {};
  if (node.grant) {
    result.grant = node.grant(call, result.value);
    result.error_stddev = hypot(result.error_stddev, result.grant->error_stddev);
  }
  return result;
}

Prediction Replay::expectation(NodeId id, const Estimate& estimate) const {
  const Tensor value = floats(estimate.value, estimate.value.shape());
  const Tensor own = broadcast_to(or_infinite(estimate.error_stddev), value.shape());
  // Attention has up to four products in a row that are never dumped.
  const int products = estimate.samples.empty() ? 1 : 4 + 2 * estimate.undumped_layers;
  // Most of the update's error is shared, so it has no one-sided test. Its scatter is still small.
  const bool is_update = graph_.nodes[id].role == Role::update;
  const double drift = is_update ? HUGE_VAL : estimate.drift + products * 2 * cut_;
  const Tensor in_all = broadcast_to(is_update ? zeros({}) : estimate.in_all, value.shape());
  // Up to about this size, zeros would pass. The update only passes that on from the gradient.
  const bool cancels = is_update ? estimate.cancels : is_within(norm(value), 4 * norm(own));
  if (estimate.samples.empty())
    return {{value, own, own, {}, drift, in_all},
            false,
            estimate.undumped_layers,
            cancels,
            estimate.grant};
  const Tensor scatter = or_infinite(scatter_of(estimate.samples, value));
  return {
      {value, hypot(own, scatter), hypot(own, times(scatter, sampling_margin)), {}, drift, in_all},
      true,
      estimate.undumped_layers,
      cancels,
      estimate.grant};
}

Prediction Replay::expect(NodeId alternative) {
  const Evaluated unfinished = std::exchange(last_, {});
  const Estimate estimate = evaluate(alternative);
  last_ = unfinished;
  return expectation(alternative, estimate);
}

void Replay::adopt(NodeId id, Estimate& estimate, const Observation& observed) const {
  estimate.value = overlay(observed, estimate.value);
  if (!observed.covered) estimate = {observed.value};
  for (Tensor& sample : estimate.samples) sample = overlay(observed, sample);
  if (observed.spread && uses_[id].stddev_is_read)
    estimate.error_stddev = hypot(*observed.spread, estimate.error_stddev);
  if (observed.spread && uses_[id].last_sampler > id)
    perturb(estimate.samples, estimate.value, *observed.spread,
            id + static_cast<NodeId>(uses_.size()));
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
  const bool is_exact = !node.formula || (node.only_amplifies && estimate.samples.empty());
  if (!is_exact && use.last_sampler > id && !all_dumped) {
    perturb(estimate.samples, estimate.value, estimate.error_stddev, id);
    const double shared = element_limit(1) * norm(estimate.in_all) / norm(estimate.value);
    estimate.drift = std::min(bounds::shared_roundings * computing_in(dtype_).unit,
                              in_quadrature(estimate.drift, shared));
  }
  estimate.in_all = zeros({});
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
