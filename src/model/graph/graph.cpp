#include "model/graph/graph.hpp"

#include <goldshard/tensor/elementwise.hpp>

#include "core/text.hpp"

namespace goldshard::graph {

double Scale::factor_in(DType dtype) const {
  return cast(full({}, factor), is_narrow ? dtype : DType::f32).item();
}

Slice Weight::held(const Layout& layout, int rank) const {
  Slice part = Slice(shape).with(axis, features.held(layout, rank));
  if (!is_of_experts) return part;
  return part.with(0, balanced_range(shape[0], layout.ep, layout.expert_index(rank)));
}

const Weight& Graph::weight(const std::string& name) const {
  const auto found = weight_index.find(name);
  if (found == weight_index.end()) refuse("the model has no parameter \"", name, "\"");
  return weights[found->second];
}

const Call* Graph::find(const std::string& name) const {
  if (name.ends_with(".indices")) return find(name.substr(0, name.size() - 8) + ".output");
  const auto found = traced.find(name.ends_with(".grad") ? name.substr(0, name.size() - 5) : name);
  return found == traced.end() ? nullptr : &calls[found->second];
}

const std::string& Graph::name_of(ValueId value) const {
  const Call& call = calls[value];
  return call.traced_as.empty() ? name_of(call.inputs.at(0)) : call.traced_as;
}

std::optional<std::string> parameter_of(const std::string& name) {
  for (const std::string_view kind :
       {".weight", ".bias", "_bias", ".sinks", ".experts.gate_up_proj", ".experts.down_proj"}) {
    const std::size_t at = name.rfind(kind);
    if (at != std::string::npos) return name.substr(0, at + kind.size());
  }
  return std::nullopt;
}

}  // namespace goldshard::graph
