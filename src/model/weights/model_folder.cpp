#include "model/weights/model_folder.hpp"

#include "core/text.hpp"
#include "io/safetensors.hpp"

namespace goldshard {

void write_model_folder(const std::filesystem::path& folder, const ModelSource& model) {
  std::error_code error;
  std::filesystem::create_directory(folder, error);
  if (error) throw Error(text(folder.string(), ": cannot be created: ", error.message()));

  write_file(folder / "config.json", model.config.json);
  const auto key = [&](const graph::Weight& weight) {
    return weight.name == graph::head_weight ? model.config.stored_head + ".weight" : weight.name;
  };
  TensorTypes types;
  for (const graph::Weight& weight : model.config.graph->weights)
    types[key(weight)] = {DType::f32, weight.shape};
  SafetensorsWriter weights(folder / "model.safetensors", {}, types);
  for (const graph::Weight& weight : model.config.graph->weights)
    weights.add(key(weight), model.read(weight.name, Slice(weight.shape)));
  weights.commit();
}

}  // namespace goldshard
