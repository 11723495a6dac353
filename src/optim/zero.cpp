// ZeRO-1 (Rajbhandari et al. 2020). Each data-parallel rank owns some rows of each parameter, and
// keeps optimizer state only for those. A step reduce-scatters the gradient to the owners, who
// update their rows and all-gather the new weight. That moves as many bytes as one all-reduce.

#include "optim/zero.hpp"

#include <algorithm>
#include <numeric>

#include <goldshard/comm/collectives.hpp>

#include "comm/hubs.hpp"
#include "core/text.hpp"
#include "tensor/reducer.hpp"

namespace goldshard {
namespace {

class OwnRows final : public Share {
 public:
  // `rows` says how many indices of the first axis each rank owns; a scalar has one.
  OwnRows(const Parameter& parameter, const Group& data, std::vector<std::int64_t> rows)
      : Share(parameter, data), rows_(std::move(rows)), own_(range_of(rows_, data.rank())) {}

  [[nodiscard]] bool is_foreign() const override { return own_.size() == 0; }

  [[nodiscard]] Slice slice() const override {
    return is_scalar() ? Share::slice() : Share::slice().narrow(0, own_);
  }

  [[nodiscard]] Tensor reduce(const Sum& terms) const override {
    // The other stage of a tied weight may have given it to another owner, so all ranks add it.
    const bool has_one_owner = std::count(rows_.begin(), rows_.end(), 0) + 1 == data().size();
    if (has_one_owner && !parameter().options().summed_over.empty())
      return own_rows(Share::reduce(terms));
    return shaped(terms.partial_over(data()).reshape(as_rows()).round_scattered(
        parameter().master().dtype(), data(), 0, rows_, {.tag = parameter().name()}));
  }

  [[nodiscard]] Sum squares(const Tensor& gradient, const Group& stages) const override {
    return Share::squares(gradient, stages).partial_over(data());
  }

  [[nodiscard]] Tensor weight() const override { return own_rows(Share::weight()); }

  void publish(const Tensor& weight) const override {
    const Tensor part = weight.ndim() == 0 ? unsqueeze(weight, 0) : weight;
    const Shape shape = parameter().master().shape();
    const TagOptions tag{parameter().name()};
    Share::publish(reshape(hubs_for(numel(shape), data().size())
                               ? gather_through_first(part, rows_, data(), tag)
                               : gather_tensor(part, data(), 0, tag),
                           shape));
  }

 private:
  [[nodiscard]] bool is_scalar() const { return parameter().master().ndim() == 0; }
  [[nodiscard]] Shape as_rows() const {
    return is_scalar() ? Shape{1} : parameter().master().shape();
  }
  [[nodiscard]] Tensor shaped(const Tensor& rows) const {
    return is_foreign() ? rows : reshape(rows, slice().local_shape());
  }
  [[nodiscard]] Tensor own_rows(const Tensor& whole) const {
    return shaped(goldshard::slice(reshape(whole, as_rows()), 0, own_));
  }

  std::vector<std::int64_t> rows_;
  Range own_;
};

// The same on all ranks that hold a shard, so that they choose the same owners.
std::int64_t mean_shard_size(const Parameter& parameter) {
  if (parameter.options().split_over.empty()) return parameter.master().numel();
  std::int64_t size = numel(parameter.slice().global_shape());
  for (const GroupRef& group : parameter.options().split_over) size /= group.size();
  return size;
}

std::vector<int> greedy_owners(const Parameters& parameters, int ranks) {
  const auto size = [&](std::size_t i) { return mean_shard_size(parameters[i]); };
  std::vector<std::size_t> order(parameters.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return size(a) > size(b); });
  std::vector<int> owners(parameters.size());
  std::vector<std::int64_t> loads(ranks, 0);
  for (const std::size_t i : order) {
    owners[i] = static_cast<int>(std::min_element(loads.begin(), loads.end()) - loads.begin());
    loads[owners[i]] += size(i);
  }
  return owners;
}

}  // namespace

std::vector<std::unique_ptr<Share>> zero_shares(const Parameters& parameters, const Group& data,
                                                const OptimizerOptions& options) {
  std::vector<int> owners = options.owners;
  if (owners.empty() && options.partition == Partition::parameters)
    owners = greedy_owners(parameters, data.size());
  if (!owners.empty() && owners.size() != parameters.size()) {
    refuse("there are ", owners.size(), " owners for ", parameters.size(), " parameters");
  }

  std::vector<std::unique_ptr<Share>> shares;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Tensor master = parameters[i].master();
    const std::int64_t count = master.ndim() == 0 ? 1 : master.size(0);
    std::vector<std::int64_t> rows = balanced_sizes(owners.empty() ? count : 0, data.size());
    if (!owners.empty()) {
      if (owners[i] < 0 || owners[i] >= data.size()) {
        refuse("the owner of \"", parameters[i].name(), "\" is rank ", owners[i],
               ", but the group has ", data.size(), " ranks");
      }
      rows[owners[i]] = count;
    }
    shares.push_back(std::make_unique<OwnRows>(parameters[i], data, std::move(rows)));
  }
  return shares;
}

}  // namespace goldshard
