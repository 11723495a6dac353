#include "train/stage.hpp"
#include "optim/zero.hpp"
#include "train/holdings.hpp"

namespace goldshard {

Stage::Stage(const ModelSource& source, const Layout& layout, const Group& world, DType dtype,
             const std::optional<Quantization>& quantization)
    : graph_(source.config.graph), layout_(layout), groups_(layout.groups(world)) {
  sections_ = sections_of(*graph_, layout, rank());
  const auto users = users_of(*graph_, sections_);
  for (const graph::Weight& weight : graph_->weights) {
    if (!users.contains(weight.name)) continue;
    const graph::Call& user = *users.at(weight.name);
    const Slice part = weight.held(layout, rank());
    if (quantization && weight.shape.size() == 2 && graph_->is_linear_in_block(user)) {
      const int in_axis = user.is<graph::Row>() ? weight.axis : 1 - weight.axis;
      packed_.try_emplace(weight.name, source, weight.name, part, in_axis, dtype, *quantization);
      continue;
    }
    index_[weight.name] = parameters_.size();
    parameters_.emplace_back(
        weight.name, source.read(weight.name, part),
        ParameterOptions{.dtype = weight.is_wide ? DType::f32 : dtype,
                         .slice = part,
                         .split_over = {weight.features.is_split ? groups_.tensor : Group(),
                                        weight.is_of_experts ? groups_.expert : Group()},
                         .summed_over = {sharers_of(weight)},
                         .equal_terms = EqualTerms::add});
    if (layout.zero == 3 && !weight.is_buffer)
      share_out(parameters_.back(), replicas_of(parameters_.back(), groups_));
  }
}

Parameters Stage::parameters_of(const graph::Section& section) const {
  Parameters used;
  for (graph::ValueId id = section.begin; id < section.end; ++id) {
    for (const std::string& name : graph_->calls[id].weights) {
      if (index_.contains(name)) used.push_back(parameter(name));
    }
  }
  return used;
}

// The ranks that hold the same part of a weight and use it for different things.
Group Stage::sharers_of(const graph::Weight& weight) const {
  if (graph_->is_tied && &weight == &graph_->token_table()) return groups_.ends;
  return is_summed_over_tensor(weight, layout_) ? groups_.tensor : Group();
}

Linear Stage::linear(const graph::Call& call, WeightLayout layout) const {
  std::optional<Parameter> bias;
  if (call.weights.size() > 1) bias = parameter(call.weights[1]);
  return Linear(parameter(call.weights[0]), bias, layout);
}

Sum Stage::quantized(const graph::Call& call, const Tensor& x) const {
  Sum y = packed_.at(call.weights[0]).times(x);
  if (call.is<graph::Row>()) y = y.partial_over(groups_.tensor);
  if (call.weights.size() > 1)
    y += Sum(broadcast_to(parameter(call.weights[1]).value(), y.shape()));
  return y;
}

}  // namespace goldshard
