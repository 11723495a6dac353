#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include <goldshard/nn/layers.hpp>

#include "model/weights/packed_weight.hpp"

namespace goldshard {

/// One rank's part of a model: its slices of the weights of its pipeline stage. The dense model is
/// the same on a world of one.
class Stage {
 public:
  /// With a `quantization`, the weights of the blocks' linear layers are no parameters. Collective.
  Stage(const ModelSource& source, const Layout& layout, const Group& world, DType dtype,
        const std::optional<Quantization>& quantization = {});

  [[nodiscard]] const graph::Graph& graph() const { return *graph_; }
  [[nodiscard]] std::span<const graph::Section> sections() const { return sections_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const ParallelGroups& groups() const { return groups_; }
  [[nodiscard]] int rank() const { return groups_.world.rank(); }
  [[nodiscard]] bool is_last() const { return groups_.pipeline.rank() + 1 == layout_.pp; }

  /// In the graph's order, buffers included.
  [[nodiscard]] const Parameters& parameters() const { return parameters_; }
  [[nodiscard]] const Parameter& parameter(const std::string& name) const {
    return parameters_[index_.at(name)];
  }
  [[nodiscard]] Parameters parameters_of(const graph::Section& section) const;
  /// This rank's part of a column or row layer, unless its weight is quantized.
  [[nodiscard]] Linear linear(const graph::Call& call, WeightLayout layout) const;
  [[nodiscard]] bool is_quantized(const graph::Call& call) const {
    return packed_.contains(call.weights[0]);
  }
  /// The terms of such a layer's output. It has no gradient.
  [[nodiscard]] Sum quantized(const graph::Call& call, const Tensor& x) const;

 private:
  [[nodiscard]] Group sharers_of(const graph::Weight& weight) const;

  std::shared_ptr<const graph::Graph> graph_;
  std::span<const graph::Section> sections_;
  Layout layout_;
  ParallelGroups groups_;
  Parameters parameters_;
  std::map<std::string, std::size_t> index_;
  std::map<std::string, PackedWeight> packed_;
};

}  // namespace goldshard
