#pragma once

#include <map>

#include "core/flags.hpp"
#include "io/json.hpp"
#include "train/job.hpp"

// The fields of `Recipe` and `Layout` are declared once, as flags. Their stored forms follow.
namespace goldshard {

// The table, in the three parts that --help shows.
void declare_model_options(Flags& flags, Recipe& recipe);
void declare_layout_options(Flags& flags, Layout& layout);
void declare_training_options(Flags& flags, Recipe& recipe);

/// For manifests and reports. The key of --micro-batches is "micro_batches".
[[nodiscard]] nlohmann::ordered_json options_json(Recipe recipe, Layout layout);
[[nodiscard]] nlohmann::ordered_json layout_json(Layout layout);
/// Reads `options_json`. Throws an InputError that names the key if its flag would refuse a value.
[[nodiscard]] std::pair<Recipe, Layout> read_options(const Json& stored);
/// For checkpoints: the options that decide the bits, as flags without their dashes.
[[nodiscard]] std::map<std::string, std::string> option_settings(Recipe recipe, Layout layout);

}  // namespace goldshard
