#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <goldshard/nn/parameter.hpp>

namespace goldshard {

/// How a linear layer stores its weight.
enum class WeightLayout {
  out_in,  ///< As PyTorch's Linear.
  in_out,  ///< As GPT-2's Conv1D.
};

/// For layers that draw their own weights. The values depend on the seed and the name alone.
struct InitOptions {
  std::uint64_t seed = 0;
  DType dtype = DType::f32;
  /// Whether a `Linear` has a bias.
  bool bias = true;
};

/// y = x Wᵀ + b, as one sum.
class Linear {
 public:
  explicit Linear(Parameter weight, std::optional<Parameter> bias = {},
                  WeightLayout layout = WeightLayout::out_in);
  /// Draws `name`.weight and `name`.bias uniformly from ±1/sqrt(in_features).
  Linear(const std::string& name, std::int64_t in_features, std::int64_t out_features,
         const InitOptions& options = {});

  [[nodiscard]] Variable operator()(const Variable& x) const;

  [[nodiscard]] const Parameter& weight() const { return weight_; }
  [[nodiscard]] const std::optional<Parameter>& bias() const { return bias_; }
  [[nodiscard]] Parameters parameters() const;

  [[nodiscard]] WeightLayout layout() const { return layout_; }
  /// The weight's axes of input and output features.
  [[nodiscard]] int in_axis() const { return layout_ == WeightLayout::out_in ? 1 : 0; }
  [[nodiscard]] int out_axis() const { return 1 - in_axis(); }

 private:
  Parameter weight_;
  std::optional<Parameter> bias_;
  WeightLayout layout_;
};

/// Looks up rows of a table [V, C]. An id out of range is an InputError that gives its position.
class Embedding {
 public:
  /// Looking up `padding_id` passes no gradient to the table.
  explicit Embedding(Parameter weight, std::optional<std::int64_t> padding_id = {});
  /// Draws `name`.weight from the standard normal distribution.
  Embedding(const std::string& name, std::int64_t vocabulary, std::int64_t width,
            const InitOptions& options = {});

  [[nodiscard]] Variable operator()(const Tensor& ids) const;

  [[nodiscard]] const Parameter& weight() const { return weight_; }
  [[nodiscard]] std::optional<std::int64_t> padding_id() const { return padding_id_; }
  [[nodiscard]] Parameters parameters() const { return {weight_}; }

 private:
  Parameter weight_;
  std::optional<std::int64_t> padding_id_;
};

}  // namespace goldshard
