#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <goldshard/nn/attention.hpp>
#include <goldshard/nn/functions.hpp>
#include <goldshard/nn/layers.hpp>
#include <goldshard/nn/routing.hpp>

// What a call in a graph can be. The interpreter, the replay and the memory estimate each have a
// function for every one of these, and do not compile without it.
namespace goldshard::graph {

struct TokenEmbedding {
  /// As with nn.Embedding's padding_idx, looking up this id passes no gradient to the table. A tied
  /// output layer still does.
  std::optional<std::int64_t> padding = {};
};

struct PositionEmbedding {};

/// Over the last axis of its input's form, even if that is split.
struct Norm {
  enum class Kind {
    rms,
    offset_rms,  ///< Its gain is 1 + weight.
    layer,       ///< Subtracts the mean, and has a bias.
  };
  Kind kind;
  double eps;
};

/// A linear layer whose output features are split.
struct Column {
  WeightLayout layout;
};

/// One whose input features are.
struct Row {
  WeightLayout layout;
};

/// One that every tensor rank has whole: a router, or a projection to a latent.
struct Replicated {
  /// Whether its weight and its result are f32, whatever the run's dtype.
  bool is_wide = false;
};

/// The same values in another `Form`.
struct View {};

/// One of the projections in a fused one. The calls for them come in a row, from index 0.
struct Part {
  int index;
  /// Of each of them.
  std::vector<std::int64_t> widths;
  /// They take turns within each head, and do not lie end to end. The widths are then a head's.
  bool is_interleaved;
};

/// Rotary position embeddings.
struct Rope {
  /// f32, one for each pair of features that turns. A function, since a config may be absurd.
  std::function<Tensor(bool is_long)> frequencies;
  double scale = 1;
  /// A batch is long if it has this position or a later one.
  std::int64_t long_from = std::numeric_limits<std::int64_t>::max();
  RotaryPairs pairs = RotaryPairs::halves;
};

/// Causal, from q, k and v. The call's name is that of its dropout, and any weight is its sinks.
///
/// Latent attention has a fourth input, which is not split: the last features of every head's key.
/// Only those turn, and as many at the end of each query.
struct Attention {
  double scale;
  std::optional<Rope> rope = {};
  std::optional<std::int64_t> window = {};
  std::optional<double> softcap = {};
};

/// act(x), or of two inputs act(gate) · up.
struct Activation {
  /// In the table of judge/ops/activations.hpp.
  std::string name;
};

/// Gated MLPs, from x and a router's logits. Its choice is traced as the router's `.indices`.
/// Its weights are gate_up and down, then any biases of those, and then any correction bias.
struct Experts {
  enum class Scores {
    softmax,
    /// The same as a normalized `softmax`, but for how other programs round it.
    softmax_of_chosen,
    /// Of f32 logits. Experts are chosen within `groups`, by their scores plus a correction bias.
    sigmoid,
  };

  std::int64_t per_token;
  Activation activation;
  /// Whether a token's weights are divided by their sum, and then rounded to the run's dtype.
  bool normalizes = true;
  bool is_narrow = false;
  Scores scores = Scores::softmax;
  ExpertGroups groups = {};
  /// Multiplies the weights.
  double scale = 1;

  /// Whether the router and both layers of an expert have one.
  bool has_biases = false;
  WeightLayout layout = WeightLayout::out_in;
  /// Whether the features of gate and up take turns.
  bool is_interleaved = false;
  /// Of `clamped_swiglu`, which then takes the place of the activation and the product.
  std::optional<GateClamp> clamp = {};

  [[nodiscard]] bool is_sigmoid() const { return scores == Scores::sigmoid; }
};

struct Add {};

struct Scale {
  double factor;
  /// Whether the factor is first rounded to the run's dtype.
  bool is_narrow = false;

  [[nodiscard]] double factor_in(DType dtype) const;
};

struct Softcap {
  double cap;
};

struct Dropout {};

/// Traces its input under the call's name, and later that value's gradient. It has no result.
struct Name {};

using Operation =
    std::variant<TokenEmbedding, PositionEmbedding, Norm, Column, Row, Replicated, View, Part,
                 Attention, Activation, Experts, Add, Scale, Softcap, Dropout, Name>;

}  // namespace goldshard::graph
