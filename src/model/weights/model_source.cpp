#include "model/weights/model_source.hpp"

#include <filesystem>
#include <memory>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>

#include "core/text.hpp"
#include "model/weights/weight_folder.hpp"

namespace goldshard {

ModelSource with_random_weights(const ModelConfig& config, std::uint64_t seed) {
  return {config, [seed, model = config.graph, stddev = config.initializer_range](
                      const std::string& name, const Slice& part) {
            const Tensor noise = normal(part, {.seed = seed, .name = name});
            const std::optional<double> neutral = model->weight(name).neutral;
            return neutral ? *neutral + 0.1 * noise : stddev * noise;
          }};
}

ModelSource open_model(const std::string& model, std::uint64_t seed,
                       std::optional<std::int64_t> layers, bool harsh) {
  const auto with_weights = harsh ? with_harsh_weights : with_random_weights;
  if (const auto json = built_in_config(model))
    return with_weights(parse_config(*json, model, layers), seed);

  std::error_code error;
  if (!std::filesystem::exists(model, error)) {
    refuse(
        "there is no model \"", model,
        "\": it must be tiny-llama, tiny-gpt2, tiny-moe, or the path of a Hugging Face folder or a "
        "config.json");
  }
  if (!std::filesystem::is_directory(model, error))
    return with_weights(read_config(model, layers), seed);
  const std::filesystem::path folder = snapshot_of(model);
  const ModelConfig config = read_config(folder, layers);
  return {config,
          [files = std::make_shared<const WeightFiles>(folder, config)](
              const std::string& name, const Slice& part) { return files->read(name, part); }};
}

}  // namespace goldshard
