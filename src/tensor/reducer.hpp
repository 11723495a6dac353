#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <goldshard/tensor/sum.hpp>

namespace goldshard {

using detail::Reducer;
using detail::SumCall;

/// Among many ranks, a message for each pair costs more than a small tensor does. It then goes
/// through the first few ranks, and this is their number.
[[nodiscard]] inline std::optional<int> hubs_for(std::int64_t elements, int ranks) {
  constexpr int crowd = 16;
  const std::int64_t hubs = 1 + (elements >> 15);
  return ranks > crowd && 2 * hubs < ranks ? std::optional(static_cast<int>(hubs)) : std::nullopt;
}

/// What the ranks that round a `Sum` together must agree on.
struct detail::SumCall {
  struct Unswapped {
    Shape shape;
    int axis;
  };

  Shape shape;
  DType dtype = DType::f32;
  /// Set for a reduce-scatter, in which rank r ends with `sizes[r]` indices of this axis.
  std::optional<int> axis = {};
  std::vector<std::int64_t> sizes = {};
  /// Anything else, such as a divisor or the name of a gradient.
  std::string tag = {};
  /// A middle axis is scattered by swapping it to the front. This is what the caller asked for.
  std::optional<Unswapped> unswapped = {};
  /// If set, only this many first ranks meet all others. The rest meet only those, and so their
  /// exchanges have only that many tensors.
  std::optional<int> hubs = {};
};

/// What a `Sum` needs from a `Group`, and what a `GroupRef` points to.
class detail::Reducer {
 public:
  virtual ~Reducer() = default;

  [[nodiscard]] static const Reducer& of(const GroupRef& group) { return *group.reducer_; }
  [[nodiscard]] static GroupRef wrap(std::shared_ptr<const Reducer> reducer) {
    return GroupRef(std::move(reducer));
  }

  [[nodiscard]] virtual int rank() const = 0;
  /// The world rank of each member.
  [[nodiscard]] virtual const std::vector<int>& members() const = 0;
  [[nodiscard]] int size() const { return static_cast<int>(members().size()); }
  [[nodiscard]] virtual const std::string& name() const = 0;
  /// False under `Reduction::rounded`.
  [[nodiscard]] virtual bool is_exact() const = 0;

  /// One step of an exact sum: sends `to_each[r]`, of any shape and dtype, to rank r, and returns
  /// what each rank sent here. Throws CommError on every rank unless all pass the same `call`.
  [[nodiscard]] virtual std::vector<Tensor> exchange(const SumCall& call,
                                                     std::vector<Tensor> to_each) const = 0;
  /// Marks the end of an exact sum's exchanges, which count as one collective.
  virtual void finish(const SumCall& call) const = 0;

  /// Every rank's tensor, of any size, for agreeing on something. Neither sent nor observed.
  [[nodiscard]] virtual std::vector<Tensor> set_up(const Tensor& mine,
                                                   std::string_view tag) const = 0;

  /// The whole of a `Reduction::rounded` sum: a ring all-reduce or reduce-scatter of `share`.
  [[nodiscard]] virtual Tensor add_rounded(const SumCall& call, const Tensor& share) const = 0;
};

}  // namespace goldshard
