// An exact sum across ranks: the steps of `Rounder`, with an exchange before each decision.
//
// Each rank of the first group, the owners, decides one area of the sum. All owners estimate
// their terms on every area and send that to the one who owns it. Any further groups, the sharers,
// then add up what their ranks hold of that area, all in rank order, so that they all get the same
// bits and find the same elements undecided. Those go the same way once more, as exact totals.

#include "tensor/round_across.hpp"

#include <algorithm>

#include <goldshard/tensor/views.hpp>

#include "core/ieee_mode.hpp"
#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/text.hpp"
#include "tensor/rounder.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

// Tiles of each area that travel together. Few enough to stay in cache, and enough for threads.
constexpr std::size_t tiles_in_a_message = 2;

// Below this many elements times ranks, every rank decides everything, in a single exchange.
constexpr std::int64_t small_sum = 1 << 15;

// A group, with the call that it sees. No group stands for a group of one.
struct Party {
  const Reducer* group = nullptr;
  SumCall call;
  // What else its ranks must agree on, or they would take each other's messages for other terms.
  std::string plan;

  [[nodiscard]] int rank() const { return group != nullptr ? group->rank() : 0; }
  [[nodiscard]] int size() const { return group != nullptr ? group->size() : 1; }
  // How many ranks this one meets, itself included if it is one of them.
  [[nodiscard]] int met() const { return call.hubs && rank() >= *call.hubs ? *call.hubs : size(); }
  [[nodiscard]] std::vector<Tensor> exchange(std::vector<Tensor> to_each) const {
    if (group == nullptr) return to_each;
    SumCall step = call;
    step.tag += plan;
    return group->exchange(step, std::move(to_each));
  }
  [[nodiscard]] std::vector<Tensor> share(const Tensor& x) const {
    return exchange(std::vector(met(), x));
  }
};

// The groups that add after number `index`, in words.
std::string groups_after(const std::vector<GroupRef>& groups, std::size_t index) {
  std::string words;
  while (++index < groups.size())
    words += text(", then over another group of ", groups[index].size());
  return words;
}

template <class T>
std::span<const T> portion(const std::vector<T>& all, std::size_t number, std::size_t size) {
  const std::size_t first = std::min(number * size, all.size());
  return std::span(all).subspan(first, std::min(size, all.size() - first));
}

template <class T>
std::size_t most_portions(const std::vector<std::vector<T>>& lists, std::size_t size) {
  std::size_t longest = 0;
  for (const auto& list : lists) longest = std::max(longest, list.size());
  return (longest + size - 1) / size;
}

// A message holds the estimates of its tiles one after the other. These are their starts, and
// lastly its size.
std::vector<std::int64_t> offsets_of(std::span<const Tile> tiles) {
  std::vector<std::int64_t> offsets{0};
  for (const Tile& tile : tiles) offsets.push_back(offsets.back() + 2 * tile.size());
  return offsets;
}

Fresh<double> estimate_message(const Rounder& rounder, std::span<const Tile> tiles) {
  const auto offsets = offsets_of(tiles);
  auto message = allocate<double>({offsets.back()});
  parallel_for(std::ssize(tiles), 1, [&](Range range) {
    rounder.estimate(tiles[range.begin], message.data + offsets[range.begin]);
  });
  return message;
}

// Adds every message but number `own` to `total`, in rank order.
void add_estimates(double* total, const std::vector<Tensor>& messages, int own,
                   std::span<const Tile> tiles) {
  const auto offsets = offsets_of(tiles);
  parallel_for(std::ssize(tiles), 1, [&](Range range) {
    const std::int64_t offset = offsets[range.begin];
    const std::int64_t size = tiles[range.begin].size();
    Estimates estimates(total + offset, size);
    (void)estimates.claim_if_blank();  // It is filled already.
    for (int rank = 0; rank < std::ssize(messages); ++rank) {
      const double* values = data_of<double>(messages[rank]) + offset;
      if (rank != own) estimates.add(0, size, values, values + size);
    }
  });
}

// Every sharer starts from rank 0's estimates, so that all get the same bits.
Fresh<double> add_shared(const std::vector<Tensor>& messages, std::span<const Tile> tiles) {
  auto total = allocate<double>(messages[0].shape());
  std::copy_n(data_of<double>(messages[0]), total.tensor.numel(), total.data);
  add_estimates(total.data, messages, 0, tiles);
  return total;
}

Fresh<Accumulator> zero_totals(std::int64_t count) {
  auto totals = allocate<Accumulator>({count, Accumulator::limb_count}, DType::i64);
  std::uninitialized_value_construct_n(totals.data, count);
  return totals;
}

Fresh<Accumulator> add_totals(const std::vector<Tensor>& messages) {
  const std::int64_t count = messages[0].size(0);
  auto totals = zero_totals(count);
  for (const Tensor& message : messages) {
    for (std::int64_t i = 0; i < count; ++i) totals.data[i].add(data_of<Accumulator>(message)[i]);
  }
  return totals;
}

class Exchange {
 public:
  Exchange(const Rounder& rounder, const Party& owners, const std::vector<Party>& sharers)
      : rounder_(rounder), owners_(owners), sharers_(sharers) {}

  // Returns the undecided elements of this rank's area.
  [[nodiscard]] std::vector<std::int64_t> decide(const std::vector<Tile>& areas) const {
    std::vector<std::vector<Tile>> tiles;
    tiles.reserve(areas.size());
    for (const Tile& area : areas) tiles.push_back(cut_into_tiles(area, 0, 1));
    std::vector<std::int64_t> undecided;
    // Even an empty sum has one exchange, in which the ranks' calls are compared.
    const std::size_t rounds = std::max<std::size_t>(most_portions(tiles, tiles_in_a_message), 1);
    for (std::size_t round = 0; round < rounds; ++round) {
      const int me = owners_.rank();
      std::vector<Tensor> messages(owners_.met());
      for (int rank = 0; rank < owners_.met(); ++rank) {
        if (rank != me)
          messages[rank] =
              estimate_message(rounder_, portion(tiles[rank], round, tiles_in_a_message)).tensor;
      }
      const auto own = portion(tiles[me], round, tiles_in_a_message);
      Fresh<double> total = estimate_message(rounder_, own);
      add_estimates(total.data, owners_.exchange(std::move(messages)), me, own);
      for (const Party& party : sharers_) total = add_shared(party.share(total.tensor), own);
      for (const Tile& tile : own) {
        const auto left = rounder_.decide(tile, total.data);
        undecided.insert(undecided.end(), left.begin(), left.end());
        total.data += 2 * tile.size();
      }
    }
    return undecided;
  }

  void settle(const std::vector<std::int64_t>& undecided) const {
    std::vector<std::vector<std::int64_t>> wanted;
    for (const Tensor& list :
         owners_.share(Tensor::from_vector({std::ssize(undecided)}, undecided))) {
      wanted.push_back(list.to_vector<std::int64_t>());
    }
    for (std::size_t batch = 0; batch < most_portions(wanted, Rounder::batch_size); ++batch) {
      std::vector<Tensor> messages;
      for (const auto& list : wanted) {
        const auto indices = portion(list, batch, Rounder::batch_size);
        const auto totals = zero_totals(std::ssize(indices));
        rounder_.add_exactly(indices, {totals.data, indices.size()});
        messages.push_back(totals.tensor);
      }
      Fresh<Accumulator> totals = add_totals(owners_.exchange(std::move(messages)));
      for (const Party& party : sharers_) totals = add_totals(party.share(totals.tensor));
      const auto own = portion(undecided, batch, Rounder::batch_size);
      rounder_.settle(own, {totals.data, own.size()});
    }
  }

 private:
  const Rounder& rounder_;
  const Party& owners_;
  const std::vector<Party>& sharers_;
};

}  // namespace

Tensor round_across(Terms terms, const std::vector<GroupRef>& groups, const SumCall& call,
                    const RoundOptions& options) {
  const IeeeMode mode;
  const std::int64_t columns = columns_of(call.shape);
  const std::int64_t rows = columns == 0 ? 0 : numel(call.shape) / columns;
  const auto is_large = [&](std::size_t i) {
    return numel(call.shape) * groups[i].size() > small_sum;
  };
  const std::optional<int> hubs = hubs_for(numel(call.shape), groups[0].size());
  const bool has_owners = call.axis || is_large(0) || hubs;
  Party owners{has_owners ? &Reducer::of(groups[0]) : nullptr, call, groups_after(groups, 0)};
  owners.call.hubs = hubs;

  // Unless there are hubs, each rank of a reduce-scatter decides the part that it ends with.
  const bool keeps_area = call.axis && !hubs;
  const bool by_columns = keeps_area ? *call.axis + 1 == std::ssize(call.shape) : columns > rows;
  std::vector<std::int64_t> sizes =
      keeps_area ? call.sizes
                 : balanced_sizes(by_columns ? columns : rows, hubs.value_or(owners.size()));
  sizes.resize(owners.size());
  if (keeps_area && !by_columns) {
    for (std::int64_t& size : sizes) size *= rows / std::max<std::int64_t>(call.shape[0], 1);
  }
  std::vector<Tile> areas;
  std::int64_t begin = 0;
  for (const std::int64_t size : sizes) {
    const Range part{begin, begin + size};
    areas.push_back(by_columns ? Tile{{0, rows}, part} : Tile{part, {0, columns}});
    begin += size;
  }

  const Shape shape =
      keeps_area ? with_size(call.shape, *call.axis, call.sizes[owners.rank()]) : call.shape;
  const Tile& area = areas[owners.rank()];
  const std::string after_others =
      text(", after another group, on ", area.rows, " by ", area.columns);
  std::vector<Party> sharers;
  for (std::size_t i = has_owners ? 1 : 0; i < groups.size(); ++i) {
    sharers.push_back({&Reducer::of(groups[i]),
                       {.shape = shape, .dtype = call.dtype, .tag = call.tag},
                       (has_owners || is_large(i) ? after_others : "") + groups_after(groups, i)});
  }

  const Rounder rounder(std::move(terms), columns, area, call.dtype, options);
  const Exchange exchange(rounder, owners, sharers);
  exchange.settle(exchange.decide(areas));
  const Tensor result = keeps_area
                            ? rounder.result()
                            : concatenate(owners.share(rounder.result()), by_columns ? 1 : 0);

  if (has_owners) owners.group->finish(call);
  for (Party& party : sharers) {
    // A ring would add only this rank's piece, even where hubs have added more.
    if (call.axis) party.call.shape[*call.axis] = call.sizes[owners.rank()];
    party.group->finish(party.call);
  }
  if (keeps_area || !call.axis) return reshape(result, shape);
  return clone(slice(reshape(result, shape), *call.axis, range_of(call.sizes, owners.rank())));
}

}  // namespace goldshard
