#include "weights/model_folder.hpp"

#include "core/text.hpp"
#include "weights/weight_files.hpp"

namespace goldshard {

void write_model_folder(const std::filesystem::path& folder, const ModelSource& model) {
  std::error_code error;
  std::filesystem::create_directory(folder, error);
  if (error) throw Error(text(folder.string(), ": cannot be created: ", error.message()));

  write_file(folder / "config.json", model.config.json);
  SafetensorsWriter weights(folder / "model.safetensors");
  for (const auto& [name, shape] : parameter_shapes(model.config)) {
    weights.add(name, model.read(name, Slice(shape)));
  }
  weights.commit();
}

}  // namespace goldshard
