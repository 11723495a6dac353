#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <variant>

#include <goldshard/nn/layers.hpp>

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

/// The same values in another `Form`.
struct View {};

/// One of the `count` projections in a fused one. The calls for them come in a row, from index 0.
struct Part {
  int index;
  int count;
  /// They take turns within each head, and do not lie end to end.
  bool is_interleaved;
};

/// Rotary position embeddings.
struct Rope {
  /// f32, one for each pair of features that turns. A function, since a config may be absurd.
  std::function<Tensor(bool is_long)> frequencies;
  double scale = 1;
  /// A batch is long if it has this position or a later one.
  std::int64_t long_from = std::numeric_limits<std::int64_t>::max();
};

/// Causal, from q, k and v. The call's name is that of its dropout.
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

/// The logits of a mixture's experts: a linear layer that every rank has whole.
struct Router {};

/// Gated MLPs, from x and a router's logits. Its choice is traced as the router's `.indices`.
struct Experts {
  std::int64_t per_token;
  Activation activation;
  /// Whether a token's weights are divided by their sum, and then rounded to the run's dtype.
  bool normalizes = true;
  bool is_narrow = false;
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
    std::variant<TokenEmbedding, PositionEmbedding, Norm, Column, Row, View, Part, Attention,
                 Activation, Router, Experts, Add, Scale, Softcap, Dropout, Name>;

}  // namespace goldshard::graph
