#include "compare/replay/means.hpp"

#include <algorithm>
#include <numeric>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard::replay {

std::string Means::whose() const {
  return micro_batches == 1 ? "data-parallel ranks" : text(micro_batches, " micro-batches");
}

std::string Means::averaged() const {
  return text("the means of the ", whose(), " are averaged, whatever their counts");
}

Tensor Means::factors(const Tensor& labels) const {
  const Tensor is_target = not_equal(shifted_labels({labels, labels}), ignored_label);
  const std::vector<double> counts = sum(cast(is_target, DType::i64), 1).to_vector();
  const double all = std::accumulate(counts.begin(), counts.end(), 0.0);
  std::vector<double> result(counts.size(), 1);
  for (const auto [begin, end] : parts) {
    const double own = std::accumulate(counts.begin() + begin, counts.begin() + end, 0.0);
    if (own > 0) std::fill(result.begin() + begin, result.begin() + end, all / own);
  }
  return {{std::ssize(result)}, result};
}

std::vector<Means> likely_means(const Setting& setting) {
  constexpr int most_guessed = 16;
  const Layout& layout = setting.layout;
  std::vector<Means> all;
  if (!setting.locate) return all;
  const auto add = [&](int count) {
    Means& means = all.emplace_back(Means{count, {}});
    for (int index = 0; index < layout.dp; ++index) {
      const Range own =
          layout.share(layout.peer(0, Axis::data, index), Axis::data, setting.batch.ids.size(0));
      for (int part = 0; part < count; ++part)
        means.parts.push_back(Layout{.micro_batches = count}.micro_batch(own, part));
    }
  };
  if (layout.dp > 1) add(1);
  if (layout.micro_batches > 1) add(layout.micro_batches);
  for (int count = 2; layout.micro_batches == 1 && count <= most_guessed; ++count) {
    if (setting.batch.ids.size(0) % (std::int64_t{layout.dp} * count) == 0) add(count);
  }
  return all;
}

Tensor by_sample(const Tensor& x, const Tensor& factors) {
  return arrays::times(x, reshape(factors, with_size(Shape(x.ndim(), 1), 0, x.size(0))));
}

}  // namespace goldshard::replay
