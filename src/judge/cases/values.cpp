#include "judge/cases/values.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/cases/space.hpp"

namespace goldshard::cases {
namespace {

// An element, and what a kind may want to know about its place.
struct Element {
  const std::vector<double>& all;
  std::int64_t width;
  // The root mean square of the finite values.
  double size;
  std::uint64_t seed;
  std::int64_t index = 0;

  [[nodiscard]] double value() const { return all[index]; }
  [[nodiscard]] std::int64_t row() const { return index / width; }
  [[nodiscard]] std::int64_t column() const { return index % width; }
  // One draw for all the elements that give the same `key`.
  [[nodiscard]] std::int64_t draw(std::int64_t key, std::int64_t bound) const {
    return Dice(seed, key).below(bound);
  }
};
using At = const Element&;

// A sum of them is far smaller than its terms, and than its running totals.
double cancelling(At e) {
  const std::int64_t mirror = e.width - 1 - e.column();
  const double large = e.all[e.row() * e.width + std::min(mirror, e.column())];
  return e.value() / 16 + (mirror == e.column() ? 0 : mirror < e.column() ? -4 : 4) * large;
}

// At the edges, so that a tail that is lost or counted twice shows even in a long sum.
double spike(At e) {
  const bool is_end = e.column() == e.width - 1 || e.column() == 0;
  const bool is_last_row = e.row() > 0 && e.index + e.width >= std::ssize(e.all);
  return e.value() * (is_end || is_last_row || e.draw(e.index, 200) == 0 ? 32 : 1);
}

// A running maximum then changes in every tile.
double rising(At e) {
  return e.value() / 4 + 8 * e.size * (1.0 * e.column() / e.width + 1.0 * e.index / e.all.size());
}

using Kind = std::pair<std::string, double (*)(At)>;

const std::vector<Kind>& kinds() {
  static const std::vector<Kind> all{
      {"normal", [](At e) { return e.value(); }},
      {"large", [](At e) { return e.value() * 8; }},
      // Exponentials overflow f32, and squares f16.
      {"huge", [](At e) { return e.value() * 200; }},
      {"small", [](At e) { return e.value() / 32; }},
      // Squares are of the size of an epsilon.
      {"tiny", [](At e) { return e.value() / 2000; }},
      {"raised", [](At e) { return e.value() + 5 * e.size; }},
      {"lowered", [](At e) { return e.value() - 5 * e.size; }},
      {"far_raised", [](At e) { return e.value() + 120 * e.size; }},
      {"far_lowered", [](At e) { return e.value() - 120 * e.size; }},
      {"zero_rows", [](At e) { return e.draw(e.row(), 3) == 0 ? 0 : e.value(); }},
      {"zero_blocks",
       [](At e) { return e.draw(e.row() * e.width + e.column() / 32, 3) == 0 ? 0 : e.value(); }},
      {"ties", [](At e) { return std::round(e.value() / e.size) * e.size; }},
      {"flat_rows",
       [](At e) { return e.draw(e.row(), 3) == 0 ? e.all[e.row() * e.width] : e.value(); }},
      {"uneven_rows",
       [](At e) { return std::ldexp(e.value(), static_cast<int>(e.draw(e.row(), 13)) - 8); }},
      {"cancelling", cancelling},
      {"spikes", spike},
      {"rising", rising},
      {"varied", [](At e) { return e.value() * (0.5 + e.draw(e.index, 128) / 256.0); }},
  };
  return all;
}

Tensor hardened_mask(const Tensor& x, const std::string& kind, std::uint64_t seed) {
  const Tensor rows = less(uniform(with_size(x.shape(), -1, 1), {seed}), 0.3);
  const Tensor start =
      less(arange(x.size(-1), DType::f32), 0.75 * static_cast<double>(x.size(-1) - 1));
  const Tensor places = kind.ends_with("rows") ? rows : start;
  return kind.starts_with("true") ? logical_or(x, places) : logical_and(x, logical_not(places));
}

Tensor hardened_integers(const Tensor& x, const std::string& kind, Dice dice, Domain domain) {
  if (kind == "ends") {
    const Tensor all = reshape(x, {-1});
    const Tensor least =
        std::isfinite(domain.least) ? full({}, domain.least, x.dtype()) : min(all, 0);
    return select(less(uniform(x.shape(), {dice.next()}), 0.5), least, max(all, 0));
  }
  const std::int64_t rows = x.size(0);
  std::vector<std::int64_t> sources(rows);
  std::iota(sources.begin(), sources.end(), 0);
  const std::int64_t chosen = dice.below(rows);
  if (kind == "repeated") {
    for (std::int64_t& source : sources) source = dice.one_in(4) ? source : chosen;
    return take(x, 0, Tensor::from_vector({rows}, sources));
  }
  if (kind != "empty_groups") refuse("there are no integers of the kind ", excerpt(kind));
  // The last offset is the total, and stays.
  std::vector<std::int64_t> ends = x.to_vector<std::int64_t>();
  for (std::int64_t i = 0; i + 1 < std::ssize(ends); ++i) {
    if (i == chosen % std::max<std::int64_t>(rows - 1, 1) || dice.one_in(4))
      ends[i] = i == 0 ? std::min<std::int64_t>(ends[0], 0) : ends[i - 1];
  }
  return cast(Tensor::from_vector(x.shape(), ends), x.dtype());
}

}  // namespace

const std::vector<std::string>& kinds_of_floats() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> all;
    for (const Kind& kind : kinds()) all.push_back(kind.first);
    all.pop_back();  // It is only for constants.
    return all;
  }();
  return names;
}

Tensor hardened(const Tensor& x, const std::string& kind, std::uint64_t seed, Domain domain) {
  if (kind == "normal" || x.numel() == 0) return x;
  if (x.ndim() == 0 && !is_float(x.dtype())) return x;
  if (x.dtype() == DType::boolean) return hardened_mask(x, kind, seed);
  if (!is_float(x.dtype())) return hardened_integers(x, kind, Dice(seed), domain);
  const auto found = std::find_if(kinds().begin(), kinds().end(),
                                  [&](const Kind& each) { return each.first == kind; });
  if (found == kinds().end()) refuse("there are no floats of the kind ", excerpt(kind));

  const std::vector<double> old = x.to_vector();
  double squares = 0;
  for (const double value : old) squares += std::isfinite(value) ? value * value : 0;
  Element at{old, x.ndim() == 0 ? 1 : x.size(-1), std::sqrt(squares / old.size()), seed};
  std::vector<double> values(old.size());
  for (; at.index < x.numel(); ++at.index) values[at.index] = found->second(at);

  // The domain is of the values as they are stored.
  values = Tensor(x.shape(), values, x.dtype()).to_vector();
  for (std::size_t i = 0; i < old.size(); ++i) {
    const bool is_inside = values[i] > domain.least && values[i] < domain.most;
    if (!is_inside || old[i] == 0 || !std::isfinite(old[i])) values[i] = old[i];
  }
  return {x.shape(), values, x.dtype()};
}

}  // namespace goldshard::cases
