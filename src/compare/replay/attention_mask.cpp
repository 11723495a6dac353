#include "compare/replay/attention_mask.hpp"

#include <algorithm>
#include <cmath>

#include <goldshard/tensor/reductions.hpp>

#include "compare/replay/context.hpp"
#include "compare/replay/precision.hpp"
#include "core/text.hpp"
#include "judge/diagnosis/causes.hpp"

namespace goldshard::replay {

std::vector<Block> Mask::blocks(std::int64_t head_dim) const {
  const std::int64_t rows = block_rows(length(), head_dim);
  const Range all{0, length()};
  if (all.size() == rows) return {{all, all}};
  std::vector<Block> found;
  for (std::int64_t first = 0; first < all.end; first += rows) {
    const std::int64_t end = std::min(first + rows, all.end);
    const Range band{std::max<std::int64_t>(first + 1 - window.value_or(end), 0), end};
    found.push_back({{first, end}, setting.keyless == Keyless::zeros ? band : all});
  }
  return found;
}

Tensor Mask::visible(Range queries, Range keys) const {
  const Tensor own = unsqueeze(places ? slice(*places, 0, queries) : arange(queries), 1);
  const Tensor key = arange(keys);
  Tensor seen = less_equal(key - static_cast<double>(ahead), own);
  if (window && *window < length())
    seen = logical_and(seen, less(own - static_cast<double>(*window), key));
  if (lost.size() > 0) {
    seen = logical_and(seen, logical_or(less(key, static_cast<double>(lost.begin)),
                                        greater_equal(key, static_cast<double>(lost.end))));
  }
  if (owners)
    seen =
        logical_and(seen, equal(unsqueeze(slice(*owners, 0, queries), 1), slice(*owners, 0, keys)));
  if (!obeys_batch) return seen;
  if (const auto padding = setting.batch.key_mask())
    return logical_and(seen, slice(*padding, 3, keys));
  if (!setting.batch.documents) return seen;
  const Tensor documents = unsqueeze(unsqueeze(*setting.batch.documents, 1), 1);
  return logical_and(seen,
                     equal(transpose(slice(documents, 3, queries)), slice(documents, 3, keys)));
}

Tensor Mask::softmax(const Tensor& scores, const Block& block) const {
  constexpr double lowest_f16 = -65504;
  const Tensor hidden = setting.keyless == Keyless::coarse
                            ? cast(cast(scores, DType::f16) + lowest_f16, DType::f32)
                            : full({}, -HUGE_VAL);
  const Tensor kept =
      select(visible(block.queries, block.keys_if(scores.size(-1))), scores, hidden);
  const auto weight = [keyless = setting.keyless == Keyless::average ? 1.0 : 0](double s,
                                                                                double top) {
    const double power = bounds::exponential(s - top);
    return top == -HUGE_VAL ? keyless : power;
  };
  const Tensor e = pointwise(weight, kept, unsqueeze(max(kept, -1), -1));
  // A row with a key comes to at least 1.
  return e / maximum(unsqueeze(sum(e, -1), -1), 1);
}

std::vector<Mistake> Mask::mistakes(const Block& block) const {
  std::vector<Mistake> all;
  const auto add = [&](const std::string& claim, const Mask& wrong) {
    all.push_back({cause::attention_mask, claim,
                   [=](const Values& in, const Share&) { return wrong.softmax(in[0], block); }});
  };
  add("attention has no causal mask", {setting, window, length()});
  add("a query sees the key after its own", {setting, window, 1});
  add("a query does not see its own key", {setting, window, -1});
  // The first or the last tile of a kernel's loop.
  for (std::int64_t tile = 16; tile <= 128 && tile < length(); tile *= 2) {
    for (const Range keys : {Range{0, tile}, Range{(length() - 1) / tile * tile, length()}}) {
      add(text("keys ", keys, " are left out"),
          {.setting = setting, .window = window, .lost = keys});
      all.back().cause = cause::lost_keys;
    }
  }
  if (setting.batch.keys || setting.batch.documents) {
    add("queries see padding, or the other documents in their row",
        {.setting = setting, .window = window, .obeys_batch = false});
  }
  for (const auto& [local, words] : local_numberings(setting)) {
    add("the mask of each context rank counts its positions " + words,
        {.setting = setting, .window = window, .places = local});
  }
  if (setting.layout.cp > 1) {
    add("a query sees only the keys of its own context rank",
        {.setting = setting, .window = window, .owners = context_owners(setting)});
  }
  if (!window) return all;
  add("attention has no window", {setting, std::nullopt});
  for (const std::int64_t keys : {*window + 1, *window - 1})
    add(text("the window holds ", keys, " keys, and not ", *window), {setting, keys});
  return all;
}

}  // namespace goldshard::replay
