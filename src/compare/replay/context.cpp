#include "compare/replay/context.hpp"

#include "judge/statistics/arrays.hpp"

namespace goldshard::replay {
namespace {

// `f(owner, index among the owner's, how many it has)` for each position.
template <class F>
Tensor by_owner(const Setting& setting, F f) {
  const Layout& layout = setting.layout;
  const std::int64_t length = setting.batch.ids.size(1);
  std::vector<std::int64_t> values(length);
  for (int owner = 0; owner < layout.cp; ++owner) {
    const Slice own =
        Slice({length}).with(0, layout.queries(layout.peer(0, Axis::context, owner), length));
    const std::int64_t count = own.local_shape()[0];
    arrays::for_each_element(own, [&](std::int64_t local, std::int64_t global) {
      values[global] = f(owner, local, count);
    });
  }
  return Tensor::from_vector({length}, values);
}

}  // namespace

Slice tokens_of(const Layout& layout, int rank, const Shape& shape) {
  return Slice(shape)
      .with(0, layout.share(rank, Axis::data, shape[0]))
      .with(1, layout.queries(rank, shape[1]));
}

Tensor only_tokens_of(const Tensor& x, const Layout& layout, int rank) {
  const Slice own = tokens_of(layout, rank, x.shape());
  return arrays::only(arrays::only(x, 0, own.ranges(0)), 1, own.ranges(1));
}

std::vector<Numbering> local_numberings(const Setting& setting) {
  if (setting.layout.cp == 1) return {};
  const std::int64_t length = setting.batch.ids.size(1);
  const auto from = [&](const char* words, auto first) {
    return Numbering{
        by_owner(setting, [&](int owner, std::int64_t local,
                              std::int64_t count) { return first(owner, count) + local; }),
        words};
  };
  std::vector all{
      from("from 0", [](int, std::int64_t) { return 0; }),
      from("as the last of the row", [=](int, std::int64_t count) { return length - count; })};
  if (setting.layout.cp_order == ContextOrder::contiguous) return all;
  all.push_back(from("as one piece, and not as two", [&](int owner, std::int64_t) {
    return balanced_range(length, setting.layout.cp, owner).begin;
  }));
  return all;
}

Tensor context_owners(const Setting& setting) {
  return by_owner(setting, [](int owner, std::int64_t, std::int64_t) { return owner; });
}

}  // namespace goldshard::replay
