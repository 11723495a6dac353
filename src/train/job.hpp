#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/optim/rules.hpp>
#include <goldshard/parallel/linear_format.hpp>

#include "model/weights/model_source.hpp"
#include "parallel/layout.hpp"
#include "train/batches.hpp"

namespace goldshard {

/// Changes whenever any result of any job changes by a bit.
inline constexpr int numerics_version = 1;

/// A step is a forward and a backward pass for each micro-batch, and then one update.
enum class Phase { forward, backward, update };
inline constexpr std::array phase_names{"forward", "backward", "update"};
[[nodiscard]] std::string to_string(Phase phase);

/// Whether a shell pattern matches the whole name.
[[nodiscard]] bool matches(const std::string& pattern, const std::string& name);

inline constexpr std::array linear_formats{LinearFormat::fp8, LinearFormat::mxfp8,
                                           LinearFormat::mxfp4, LinearFormat::nvfp4};

struct Recipe {
  DType dtype = DType::f32;
  AdamW adamw = {};
  /// The largest gradient norm; 0 is off.
  double clip = 1;
  double dropout = 0;
  /// By default 65536 for f16, and none otherwise.
  std::optional<double> loss_scale = {};
  std::uint64_t seed = 0;
  /// Shell patterns for the parameters that get no weight decay.
  std::vector<std::string> no_decay = {};
  /// The weight of the experts' balancing loss.
  double router_loss = 0;
  /// Of the operands of the blocks' column and row layers.
  std::optional<LinearFormat> linear_format = {};
  ScaleRule scale_rule = ScaleRule::ocp;

  /// For a report: "bf16", or "bf16 with mxfp8 linear layers".
  [[nodiscard]] std::string precision() const;
  [[nodiscard]] bool decays(const std::string& parameter) const;
  [[nodiscard]] std::optional<double> first_loss_scale() const {
    return dtype == DType::f16 ? loss_scale.value_or(65536) : loss_scale;
  }
};

/// What is computed. It alone decides the bits.
struct Job {
  ModelSource model;
  Batches batches;
  Recipe recipe = {};
};

/// Throws InputError if the model cannot be split so.
void validate(const Layout& layout, const ModelConfig& config);

}  // namespace goldshard
