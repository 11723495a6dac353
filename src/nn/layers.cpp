#include <goldshard/nn/layers.hpp>

#include <algorithm>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>

#include "core/text.hpp"
#include "nn/linear_inputs.hpp"
#include "nn/vocabulary.hpp"

namespace goldshard {
namespace {

Parameter drawn(const std::string& name, const Shape& shape, std::int64_t in_features,
                const InitOptions& options) {
  const Tensor centered = 2 * uniform(shape, {.seed = options.seed, .name = name}) - 1;
  return {name,
          centered / std::sqrt(static_cast<double>(std::max<std::int64_t>(in_features, 1))),
          {.dtype = options.dtype}};
}

void require_matrix(std::string_view layer, const Parameter& weight) {
  if (weight.value().ndim() != 2) {
    refuse(layer, ": the weight \"", weight.name(), "\" must be a matrix, not ",
           describe(weight.value()));
  }
}

}  // namespace

Linear::Linear(Parameter weight, std::optional<Parameter> bias, WeightLayout layout)
    : weight_(std::move(weight)), bias_(std::move(bias)), layout_(layout) {
  require_matrix("Linear", weight_);
  const std::int64_t outputs = weight_.value().size(out_axis());
  if (bias_ && bias_->value().shape() != Shape{outputs}) {
    refuse("Linear: the bias \"", bias_->name(), "\" is ", describe(bias_->value()),
           ", but the weight has ", outputs, " output features");
  }
}

Linear::Linear(const std::string& name, std::int64_t in_features, std::int64_t out_features,
               const InitOptions& options)
    : Linear(drawn(name + ".weight", {out_features, in_features}, in_features, options)) {
  if (options.bias) bias_ = drawn(name + ".bias", {out_features}, in_features, options);
}

Variable Linear::operator()(const Variable& x) const {
  return linear(terms_of(*this, x), inputs_of(*this, x));
}

Parameters Linear::parameters() const {
  return bias_ ? Parameters{weight_, *bias_} : Parameters{weight_};
}

Embedding::Embedding(Parameter weight, std::optional<std::int64_t> padding_id)
    : weight_(std::move(weight)), padding_id_(padding_id) {
  require_matrix("Embedding", weight_);
  const Range ids{0, weight_.slice().global_shape()[0]};
  if (padding_id && !ids.contains(*padding_id))
    refuse("Embedding: the padding id ", *padding_id, " is outside ", ids);
}

Embedding::Embedding(const std::string& name, std::int64_t vocabulary, std::int64_t width,
                     const InitOptions& options)
    : Embedding(
          Parameter(name + ".weight",
                    normal({vocabulary, width}, {.seed = options.seed, .name = name + ".weight"}),
                    {.dtype = options.dtype})) {}

Variable Embedding::operator()(const Tensor& ids) const {
  const std::int64_t vocabulary = weight_.value().size(0);
  return look_up(weight_, ids, {vocabulary, {0, vocabulary}}, padding_id_);
}

}  // namespace goldshard
