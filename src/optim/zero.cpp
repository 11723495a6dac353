// ZeRO (Rajbhandari et al. 2020). Each data-parallel rank owns some rows of each parameter, and
// keeps optimizer state only for those. A step reduce-scatters the gradient to the owners, who
// update their rows and all-gather the new weight. That moves as many bytes as one all-reduce.
//
// Stage 2 also sends a gradient's terms to the owners early, and stage 3 leaves out the all-gather
// until a layer needs the weight.

#include "optim/zero.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/comm/sums.hpp>

#include "comm/hubs.hpp"
#include "core/indexing.hpp"
#include "core/text.hpp"
#include "nn/masters.hpp"
#include "parallel/placement.hpp"
#include "tensor/reducer.hpp"
#include "tensor/set_up.hpp"
#include "tensor/sum_parts.hpp"

namespace goldshard {
namespace {

Tensor gather_rows(const Tensor& own, const std::vector<std::int64_t>& rows, const Group& data,
                   const TagOptions& tag) {
  const std::int64_t elements = numel(with_size(own.shape(), 0, total_of(rows)));
  return hubs_for(elements, data.size()) ? gather_through_first(own, rows, data, tag)
                                         : gather_tensor(own, data, 0, tag);
}

class OwnRows final : public Share {
 public:
  // `rows` says how many indices of the first axis each rank owns; a scalar has one.
  OwnRows(const Parameter& parameter, const Group& data, std::vector<std::int64_t> rows, int stage)
      : Share(parameter, data),
        rows_(std::move(rows)),
        own_(range_of(rows_, data.rank())),
        sends_terms_(stage >= 2 && data.size() > 1 && data.reduction() == Reduction::exact &&
                     !is_scalar()) {
    if (sends_terms_)
      Masters::node(parameter).lighten = std::bind_front(&OwnRows::send_terms, this);
  }
  ~OwnRows() override {
    if (sends_terms_) Masters::node(parameter()).lighten = nullptr;
  }

  [[nodiscard]] bool is_part() const override { return true; }
  [[nodiscard]] bool is_foreign() const override { return own_.size() == 0; }
  [[nodiscard]] bool has_travelled() const override { return has_travelled_; }
  void clear_grad() override {
    Share::clear_grad();
    has_travelled_ = false;
  }
  [[nodiscard]] Slice slice() const override {
    return is_scalar() ? Share::slice() : Share::slice().narrow(0, own_);
  }

  [[nodiscard]] Tensor reduce(const Sum& terms) const override {
    // The other stage of a tied weight may have given it to another owner, so all ranks add it.
    const bool has_one_owner = std::count(rows_.begin(), rows_.end(), 0) + 1 == data().size();
    if (has_one_owner && !parameter().options().summed_over.empty())
      return cut(Share::reduce(terms));
    return shaped(terms.partial_over(data()).reshape(as_rows()).round_scattered(
        dtype(), data(), 0, rows_, {.tag = parameter().name()}));
  }

 protected:
  [[nodiscard]] Tensor cut(const Tensor& local) const override {
    return shaped(goldshard::slice(reshape(local, as_rows()), 0, own_));
  }

  [[nodiscard]] Tensor join(const Tensor& part, const TagOptions& tag) const override {
    const Tensor own = part.ndim() == 0 ? unsqueeze(part, 0) : part;
    return reshape(gather_rows(own, rows_, data(), tag), shape());
  }

 private:
  // Each rank is left with the exact totals of its own rows. While the operands are lighter than
  // that, they are the better thing to keep. Once there are totals, operands only add to them.
  void send_terms(std::optional<Sum>& gradient) {
    const std::string tag = "terms of " + parameter().name();
    const double share = (has_travelled_ ? 0.25 : 1) / data().size();
    const Numbers mine{gradient && SumParts::is_heavy(*gradient, share)};
    const std::vector<Numbers> all = all_gather_list(mine, data(), tag);
    if (std::find(all.begin(), all.end(), Numbers{1}) == all.end()) return;
    const Sum terms =
        std::exchange(gradient, std::nullopt).value_or(Sum::zero(shape())).partial_over(data());
    gradient =
        reduce_scatter(terms, data(), {.sizes = rows_, .tag = tag}).pad(0, own_.begin, shape()[0]);
    has_travelled_ = true;
  }

  [[nodiscard]] Shape shape() const { return parameter().slice().local_shape(); }
  [[nodiscard]] bool is_scalar() const { return shape().empty(); }
  [[nodiscard]] Shape as_rows() const { return is_scalar() ? Shape{1} : shape(); }
  [[nodiscard]] Tensor shaped(const Tensor& rows) const {
    return is_foreign() ? rows : reshape(rows, slice().local_shape());
  }

  std::vector<std::int64_t> rows_;
  Range own_;
  bool sends_terms_;
  bool has_travelled_ = false;
};

// The same on all ranks that hold a shard, so that they choose the same owners.
std::int64_t mean_shard_size(const Parameter& parameter) {
  if (parameter.options().frozen) return 0;
  if (parameter.options().split_over.empty()) return numel(parameter.slice().local_shape());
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

void share_out(const Parameter& parameter, const Group& replicas) {
  const Shape shape = parameter.slice().local_shape();
  if (shape.empty() || replicas.size() == 1 || Masters::keeps_rows(parameter)) return;
  const auto rows = balanced_sizes(shape[0], replicas.size());
  Masters::keep_rows(parameter, range_of(rows, replicas.rank()),
                     [=, tag = "rows of " + parameter.name()](const Tensor& own) {
                       return gather_rows(own, rows, replicas, {tag});
                     });
}

std::vector<std::unique_ptr<Share>> zero_shares(const Parameters& parameters,
                                                const ParallelGroups& groups,
                                                const OptimizerOptions& options, int stage) {
  std::vector<int> owners = options.owners;
  if (owners.empty() && options.partition == Partition::parameters)
    owners = greedy_owners(parameters, groups.data.size());
  if (!owners.empty() && (stage == 3 || groups.expert.size() > 1))
    refuse(
        "with Zero3 or expert ranks, each rank owns rows of every parameter; leave out owners and "
        "partition");
  if (!owners.empty() && owners.size() != parameters.size()) {
    refuse("there are ", owners.size(), " owners for ", parameters.size(), " parameters");
  }

  std::vector<std::unique_ptr<Share>> shares;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Group& data = replicas_of(parameters[i], groups);
    const Shape shape = parameters[i].slice().local_shape();
    const std::int64_t count = shape.empty() ? 1 : shape[0];
    std::vector<std::int64_t> rows = balanced_sizes(owners.empty() ? count : 0, data.size());
    if (!owners.empty()) {
      if (owners[i] < 0 || owners[i] >= data.size()) {
        refuse("the owner of \"", parameters[i].name(), "\" is rank ", owners[i],
               ", but the group has ", data.size(), " ranks");
      }
      rows[owners[i]] = count;
    }
    shares.push_back(std::make_unique<OwnRows>(parameters[i], data, std::move(rows), stage));
  }
  return shares;
}

}  // namespace goldshard
