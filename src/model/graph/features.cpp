#include "model/graph/features.hpp"

#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"

namespace goldshard::graph {
namespace {

std::vector<Range> ranges_of(const Features& features, const Layout& layout, int rank,
                             bool with_borrowed) {
  if (!features.is_split) return {{0, features.size()}};
  std::vector<Range> ranges;
  std::int64_t start = 0;
  for (const auto& [count, width, sharers] : features.parts) {
    const Range queries = layout.share(rank, Axis::tensor, count * sharers);
    const auto first = with_borrowed ? queries.begin / sharers : ceil_div(queries.begin, sharers);
    const std::int64_t unit = features.form == Form::flat ? width : 1;
    ranges.push_back({start + first * unit, start + ceil_div(queries.end, sharers) * unit});
    start += count * unit;
  }
  return ranges;
}

}  // namespace

std::int64_t Features::size() const {
  std::int64_t total = 0;
  for (const Pieces& part : parts) total += part.size();
  return total;
}

Shape Features::shape(std::int64_t samples, std::int64_t length) const {
  if (form == Form::flat) return {samples, length, size()};
  if (form == Form::by_head) return {samples, length, parts[0].count, parts[0].width};
  return {samples, parts[0].count, length, parts[0].width};
}

std::vector<Range> Features::held(const Layout& layout, int rank) const {
  return ranges_of(*this, layout, rank, false);
}

std::vector<Range> Features::used(const Layout& layout, int rank) const {
  return ranges_of(*this, layout, rank, true);
}

Tensor Features::arrange(const Tensor& flat) const {
  if (form == Form::flat) return flat;
  const std::int64_t width = parts[0].width;
  const Tensor heads = reshape(flat, {flat.size(0), flat.size(1), flat.size(2) / width, width});
  return transpose(heads, 2, axis());
}

Tensor Features::flatten(const Tensor& x) const {
  if (form == Form::flat) return x;
  const Tensor heads = transpose(x, 2, axis());
  return reshape(heads, {heads.size(0), heads.size(1), heads.size(2) * heads.size(3)});
}

}  // namespace goldshard::graph
