#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include <goldshard/core/slice.hpp>
#include <goldshard/tensor/tensor.hpp>

#include "model/config.hpp"

namespace goldshard {

/// A model before it is split: its config, and any part of any of its weights.
struct ModelSource {
  ModelConfig config;
  /// f32. Ranks call it at the same time.
  std::function<Tensor(const std::string& name, const Slice& part)> read;
};

/// Biases are not zero and gains are not one, since tidy values hide bugs.
[[nodiscard]] ModelSource with_random_weights(const ModelConfig& config, std::uint64_t seed);

/// Random weights that provoke the faults which mild ones hide. docs/numerics.md defines them.
[[nodiscard]] ModelSource with_harsh_weights(const ModelConfig& config, std::uint64_t seed);

/// `model` is a built-in name, a Hugging Face folder or a lone config.json. All but the
/// folder get random weights from `seed`. With `layers`, only so many blocks are kept.
[[nodiscard]] ModelSource open_model(const std::string& model, std::uint64_t seed,
                                     std::optional<std::int64_t> layers = {}, bool harsh = false);

}  // namespace goldshard
