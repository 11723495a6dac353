#include <goldshard/nn/loss.hpp>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/record.hpp"
#include "core/indexing.hpp"
#include "nn/vocabulary.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

// Each token's element of x [..., V] at its label, as a sum that is empty on the other shards.
Sum at_labels(const Tensor& x, const Tensor& labels, Range held) {
  std::vector<std::int64_t> positions;
  std::vector<std::int64_t> tokens;
  const auto wanted = labels.to_vector<std::int64_t>();
  for (std::int64_t token = 0; token < std::ssize(wanted); ++token) {
    if (!held.contains(wanted[token])) continue;
    positions.push_back(token * held.size() + wanted[token] - held.begin);
    tokens.push_back(token);
  }
  const Tensor found =
      take(reshape(x, {x.numel()}), 0, Tensor::from_vector({std::ssize(positions)}, positions));
  return Sum(found).scatter_add(0, tokens, labels.numel()).reshape(labels.shape());
}

}  // namespace

Variable cross_entropy(const Variable& logits, const Tensor& given_labels,
                       const VocabularyShard& shard, const AcrossShards& across,
                       const CrossEntropyOptions& options) {
  const double smoothing = options.label_smoothing;
  if (!(smoothing >= 0 && smoothing <= 1))
    refuse("cross_entropy: label_smoothing must lie in [0, 1], not ", smoothing);
  if (given_labels.shape() != without_axis(logits.shape(), -1)) {
    refuse("cross_entropy: the labels ", describe(given_labels), " do not fit the logits ",
           describe(logits.value()));
  }
  const Tensor labels = checked_ids("label", given_labels, shard.total, options.ignore_index);
  const Tensor valid = not_equal(labels, static_cast<double>(options.ignore_index));
  const Tensor x = widened("cross_entropy", logits.value());
  const DType wide = x.dtype();

  const Tensor z = x - unsqueeze(across.max(max(x, -1)), -1);
  const Tensor e = exp(z);
  const Tensor total = across.sum(Sum::over(e, {-1})).round(wide, {.tag = "softmax denominator"});
  const Tensor log_total = log(total);
  Tensor loss =
      log_total - across.sum(at_labels(z, labels, shard.held)).round(wide, {.tag = "target logit"});
  if (smoothing != 0) {
    const Tensor mean_z =
        across.sum(Sum::over(z, {-1})).round(wide, {.divisor = shard.total, .tag = "mean logit"});
    loss = (1 - smoothing) * loss + smoothing * (log_total - mean_z);
  }

  return record(
      OpKind::local, "cross_entropy", select(valid, loss, 0), {logits}, [=](const Tensor& dy) {
        const double spread = smoothing / static_cast<double>(shard.total);
        const Tensor is_label = equal(arange(shard.held), unsqueeze(labels, -1));
        const Tensor target = select(is_label, full({}, 1 - smoothing + spread, wide), spread);
        const Tensor slope = select(unsqueeze(valid, -1), e / unsqueeze(total, -1) - target, 0);
        return Gradients{Sum::product(slope, unsqueeze(select(valid, dy, 0), -1))};
      });
}

Variable cross_entropy(const Variable& logits, const Tensor& labels,
                       const CrossEntropyOptions& options) {
  const std::int64_t classes = logits.value().size(-1);
  return cross_entropy(logits, labels, {classes, {0, classes}}, {}, options);
}

}  // namespace goldshard
