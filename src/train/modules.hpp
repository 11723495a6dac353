#pragma once

#include <functional>
#include <optional>
#include <string>

#include <goldshard/nn/quantize.hpp>
#include <goldshard/parallel/groups.hpp>
#include <goldshard/parallel/heads.hpp>
#include <goldshard/parallel/linear.hpp>
#include <goldshard/parallel/vocabulary.hpp>

#include "train/pass.hpp"
#include "weights/model_source.hpp"

// The parts that both models are made of. Each is a library layer that knows its name in
// transformers, loads this rank's slice of its weights, and records its input and output.
namespace goldshard {

struct ModelOptions {
  DType dtype = DType::f32;
  bool sequence_parallel = false;
  /// Of the linear layers in the blocks, whose weights are then no parameters.
  std::optional<Quantization> quantization = {};
};

using Module = std::function<Variable(const Pass&, const Variable&)>;
using Lookup = std::function<Variable(const Pass&)>;

/// An activation on its way into a tensor-parallel region.
struct Entering {
  Variable outside;
  /// With all positions. Layers that share an input share this, so that its gradient is one sum.
  Variable inside;
};
using Entry = std::function<Entering(const Variable&)>;
using Column = std::function<Variable(const Pass&, const Entering&)>;

/// Takes q [B, T, heads, D], and k and v with the heads that this rank owns.
using Attention =
    std::function<Variable(const Pass&, const Variable& q, const Variable& k, const Variable& v)>;

struct LinearForm {
  bool bias;
  WeightLayout layout = WeightLayout::out_in;
};

/// Makes one rank's modules, and keeps the list of their parameters.
class Builder {
 public:
  Builder(const ModelSource& source, const ParallelGroups& groups, const ModelOptions& options);

  [[nodiscard]] const ModelConfig& config() const { return source_.config; }
  [[nodiscard]] const HeadSplit& heads() const { return heads_; }
  [[nodiscard]] const Parameters& parameters() const { return parameters_; }

  /// This rank's features of the queries, of the keys or values, of the MLP's middle, and of the
  /// logits.
  [[nodiscard]] Features query_features() const;
  [[nodiscard]] Features kv_features() const;
  [[nodiscard]] Features mlp_features() const;
  [[nodiscard]] Features vocabulary() const;

  [[nodiscard]] Lookup token_embedding(const std::string& name);
  [[nodiscard]] Lookup position_embedding(const std::string& name);
  [[nodiscard]] Module layer_norm(const std::string& name);
  [[nodiscard]] Module rms_norm(const std::string& name);
  [[nodiscard]] Entry entry() const;
  [[nodiscard]] Column column(const std::string& name, const Features& outputs, LinearForm form);
  /// Its input may still have its features as [heads, D].
  [[nodiscard]] Module row(const std::string& name, const Features& inputs, LinearForm form);
  /// `name` is that of its dropout.
  [[nodiscard]] Attention attention(const std::string& name, std::int64_t layer) const;
  /// The output layer, which may be tied to the token embedding named `embedding`.
  [[nodiscard]] Column head(const std::string& embedding);

 private:
  /// Makes the local layer for one call, since a quantized weight is decoded each time.
  using Weight = std::function<Linear(const std::optional<Parameter>& bias)>;

  Parameter load(const std::string& name, const Slice& part, ParameterOptions options);
  Parameter split(const std::string& name, const Slice& part);
  Parameter replicated(const std::string& name, const Shape& shape);
  Weight block_weight(const std::string& name, const Slice& part, WeightLayout layout);
  Parameter token_table(const std::string& name);
  [[nodiscard]] Features balanced(std::int64_t size) const;
  [[nodiscard]] Column column(const std::string& name, const Features& outputs,
                              const std::function<Linear()>& local) const;
  [[nodiscard]] std::optional<int> sequence_axis() const;

  const ModelSource& source_;
  const ParallelGroups& groups_;
  ModelOptions options_;
  HeadSplit heads_;
  Parameters parameters_;
  std::optional<Parameter> token_table_;
};

[[nodiscard]] Variable activate(Activation activation, const Variable& x);

/// [B, T, heads · D] as [B, T, heads, D].
[[nodiscard]] Variable split_heads(const Variable& x, std::int64_t head_dim);

}  // namespace goldshard
