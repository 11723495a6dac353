#include "optim/share.hpp"

#include <algorithm>
#include <numeric>
#include <span>

#include <goldshard/comm/collectives.hpp>

#include "core/text.hpp"

namespace goldshard {
namespace {

// The same on all ranks that hold a shard, so that they choose the same owners.
std::int64_t mean_shard_size(const Parameter& parameter) {
  if (parameter.options().split_over.empty()) return parameter.master().numel();
  std::int64_t size = numel(parameter.slice().global_shape());
  for (const GroupRef& group : parameter.options().split_over) size /= group.size();
  return size;
}

// Whether a rank of `stages` comes before this one in `sharers`.
bool follows_another_stage(const GroupRef& sharers, const Group& stages) {
  const auto earlier = std::span(sharers.members()).first(sharers.rank());
  return stages.size() > 1 &&
         std::find_first_of(earlier.begin(), earlier.end(), stages.members().begin(),
                            stages.members().end()) != earlier.end();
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

Share::Share(Parameter parameter, Group data, std::optional<std::vector<std::int64_t>> rows)
    : parameter_(std::move(parameter)), data_(std::move(data)), rows_(std::move(rows)) {}

bool Share::is_foreign() const {
  return rows_ && (*rows_)[data_.rank()] == 0;
}

Shape Share::as_rows() const {
  return parameter_.master().ndim() == 0 ? Shape{1} : parameter_.master().shape();
}

Slice Share::slice() const {
  if (!rows_ || parameter_.master().ndim() == 0) return parameter_.slice();
  return parameter_.slice().narrow(0, range_of(*rows_, data_.rank()));
}

Tensor Share::reduce(const Sum& terms) const {
  const Sum all = terms.partial_over(data_);
  const DType dtype = parameter_.master().dtype();
  const RoundOptions named{.tag = parameter_.name()};
  if (!rows_) return all.round(dtype, named);
  // The other stage of a tied weight may have given it to another owner, so all ranks add it.
  const bool has_one_owner = std::count(rows_->begin(), rows_->end(), 0) + 1 == data_.size();
  if (has_one_owner && !parameter_.options().summed_over.empty())
    return own_rows(all.round(dtype, named));
  const Tensor part = all.reshape(as_rows()).round_scattered(dtype, data_, 0, *rows_, named);
  return is_foreign() ? part : reshape(part, slice().local_shape());
}

Sum Share::squares(const Tensor& gradient, const Group& stages) const {
  const Tensor flat = reshape(gradient, {gradient.numel()});
  Sum sum = Sum::product(flat, flat, {0});
  // A weight that is tied across pipeline stages counts on the first.
  for (const GroupRef& group : parameter_.options().summed_over) {
    if (follows_another_stage(group, stages)) sum = Sum::zero({});
  }
  for (const GroupRef& group : parameter_.options().split_over) sum = sum.partial_over(group);
  return rows_ ? sum.partial_over(data_) : sum;
}

Tensor Share::own_rows(const Tensor& whole) const {
  const Tensor part =
      goldshard::slice(reshape(whole, as_rows()), 0, range_of(*rows_, data_.rank()));
  return is_foreign() ? part : reshape(part, slice().local_shape());
}

Tensor Share::weight() const {
  return rows_ ? own_rows(parameter_.master()) : parameter_.master();
}

void Share::publish(const Tensor& weight) const {
  if (!rows_) return parameter_.assign(weight);
  const Tensor part = weight.ndim() == 0 ? unsqueeze(weight, 0) : weight;
  parameter_.assign(reshape(gather_tensor(part, data_, 0, {.tag = parameter_.name()}),
                            parameter_.master().shape()));
}

std::vector<Share> partition(const Parameters& parameters, const Group& data,
                             const OptimizerOptions& options) {
  std::vector<int> owners = options.owners;
  if (owners.empty() && options.partition == Partition::parameters)
    owners = greedy_owners(parameters, data.size());
  if (!owners.empty() && owners.size() != parameters.size()) {
    refuse("there are ", owners.size(), " owners for ", parameters.size(), " parameters");
  }

  std::vector<Share> shares;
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
    shares.emplace_back(parameters[i], data, std::move(rows));
  }
  return shares;
}

}  // namespace goldshard
