#include <array>
#include <cmath>
#include <map>
#include <set>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/views.hpp>

#include "model/weights/model_source.hpp"

namespace goldshard {
namespace {

// Its square is a tenth of the usual epsilon.
constexpr double tiny = 0.001;
// Of scores and logits. At three times as much, an f32 exponential overflows.
constexpr double large = 30;

// The weights that last scale the queries and keys of the last attention, each with the width of
// its input. Earlier blocks stay mild, since a softmax with one winner hides other faults.
std::map<std::string, std::int64_t> score_weights(const graph::Graph& model) {
  std::map<std::string, std::int64_t> widths;
  for (const graph::Call& call : model.calls) {
    if (!call.is<graph::Attention>()) continue;
    widths.clear();
    for (const int side : {0, 1}) {
      const graph::Call* source = &model.input(call, side);
      while (source->weights.empty()) source = &model.input(*source);
      widths[source->weights[0]] = model.input(*source).features.size();
    }
  }
  return widths;
}

// Rows take turns at being ordinary, tiny, far from zero and large.
Tensor table(const Tensor& noise, const Slice& part, double stddev) {
  const Shape& shape = part.global_shape();
  const auto by_row = [&](const std::array<double, 4>& kinds) {
    std::vector<double> rows(shape[0]);
    for (std::size_t id = 0; id < rows.size(); ++id) rows[id] = kinds[id % 4];
    return slice(broadcast_to(Tensor({shape[0], 1}, rows), shape), part);
  };
  return by_row({0, 0, 100 * stddev, 0}) +
         by_row({stddev, tiny, stddev, large / std::sqrt(static_cast<double>(shape[1]))}) * noise;
}

// To add to the bias before a clamp, where gate and up take turns. Of every four pairs, one has its
// gate beyond the limit, and two have their up beyond it, on either side.
Tensor beyond(double limit, const Slice& part) {
  constexpr std::array<double, 8> turns{0, 0, 2, 0, 0, 2, 0, -2};
  const Shape& shape = part.global_shape();
  std::vector<double> row(shape[1]);
  for (std::size_t i = 0; i < row.size(); ++i) row[i] = limit * turns[i % turns.size()];
  return slice(broadcast_to(Tensor({shape[1]}, row), shape), part);
}

}  // namespace

ModelSource with_harsh_weights(const ModelConfig& config, std::uint64_t seed) {
  std::set<std::string> positions;
  std::map<std::string, double> limits;  // Of the last clamp, under the name of the bias before it.
  for (const graph::Call& call : config.graph->calls) {
    if (call.is<graph::PositionEmbedding>()) positions.insert(call.weights[0]);
    const auto* experts = std::get_if<graph::Experts>(&call.op);
    if (experts != nullptr && experts->clamp && experts->has_biases)
      limits = {{call.weights[2], experts->clamp->limit}};
  }
  return {config,
          [=, mild = with_random_weights(config, seed).read, scores = score_weights(*config.graph)](
              const std::string& name, const Slice& part) {
            const graph::Graph& model = *config.graph;
            const auto noise = [&] { return normal(part, {.seed = seed, .name = name}); };
            if (name == model.token_table().name || name == graph::head_weight)
              return table(noise(), part, config.initializer_range);
            if (positions.contains(name)) return tiny * noise();
            if (limits.contains(name)) return mild(name, part) + beyond(limits.at(name), part);
            if (!scores.contains(name)) return mild(name, part);
            if (model.weight(name).neutral) return mild(name, part) + (std::sqrt(large) - 1);
            return std::sqrt(large / static_cast<double>(scores.at(name))) * noise();
          }};
}

}  // namespace goldshard
