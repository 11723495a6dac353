// What a step will trace is known from the model's graph, before it runs.

#include "golden/golden.hpp"
#include "judge/memory_estimate.hpp"
#include "train/memory_estimate.hpp"

namespace goldshard {

TensorTypes traced_types(const Job& job, const Shape& batch, const std::set<std::string>& names) {
  const graph::Graph& model = *job.model.config.graph;
  TensorTypes types{{"input_ids", {DType::i64, batch}},
                    {"labels", {DType::i64, batch}},
                    {"loss", {DType::f32, {}}},
                    {"grad_norm", {DType::f32, {}}}};
  const bool is_scaled = job.recipe.first_loss_scale().value_or(1) != 1;
  for (const graph::Call& call : model.calls) {
    const Shape shape = call.features.shape(batch[0], batch[1]);
    if (call.is<graph::Name>()) {
      const auto* layer = std::get_if<graph::Replicated>(&model.input(call).op);
      const DType dtype = layer != nullptr && layer->is_wide ? DType::f32 : job.recipe.dtype;
      types[call.name] = {dtype, shape};
      types[call.name + ".grad"] = {is_scaled ? DType::f32 : dtype, shape};
    } else if (call.is<graph::Dropout>()) {
      types[call.name + ".dropout_mask"] = {DType::boolean, shape};
    } else if (call.is<graph::Attention>()) {
      const Shape scores{batch[0], call.features.parts[0].count, batch[1], batch[1]};
      types[call.name + ".dropout_mask"] = {DType::boolean, scores};
    } else if (const auto* experts = std::get_if<graph::Experts>(&call.op)) {
      const Shape chosen{batch[0], batch[1], experts->per_token};
      types[model.input(call, 1).name + ".indices"] = {DType::i64, chosen};
    }
  }
  std::erase_if(types, [&](const auto& each) { return !names.contains(each.first); });
  for (const std::string& name : names) {
    if (const auto parameter = graph::parameter_of(name))
      types[name] = {DType::f32, model.weight(*parameter).shape};
  }
  return types;
}

double estimate_disk(const Job& job, const Shape& batch, const Layout& layout,
                     const std::set<std::string>& names) {
  const graph::Graph& model = *job.model.config.graph;
  double total = 0;
  for (const graph::Weight& weight : model.weights) total += 4 * elements(weight.shape);
  for (const auto& [name, type] : traced_types(job, batch, names)) {
    const graph::Call* call = model.find(name);
    int copies = call != nullptr && call->features.is_split ? 1 : layout.tp;
    if (const auto parameter = graph::parameter_of(name)) {
      const graph::Weight& weight = model.weight(*parameter);
      copies = replicas_of(weight, layout) * (weight.features.is_split ? 1 : layout.tp);
    }
    total += static_cast<double>(size_of(type.dtype)) * elements(type.shape) *
             (is_dense(layout) ? 1 : 1 + copies);
  }
  return total;
}

}  // namespace goldshard
