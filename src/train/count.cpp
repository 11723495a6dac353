// Counts a training step without running it. For each call of the graph, `Counter` adds up the
// products and collectives that the interpreter and its backward pass would make, from the shapes
// alone. Micro-batches of one size are walked once. count_test.cpp holds it to real steps.

#include "train/count.hpp"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "comm/ring_cost.hpp"
#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/text.hpp"
#include "parallel/low_precision.hpp"

namespace goldshard {
namespace counting {
namespace {

using Count = std::int64_t;
using Factors = std::initializer_list<Count>;
using enum Phase;

constexpr Count f32_bytes = 4;

// Adds the product of `factors` to `total`.
void add(Count& total, Factors factors) {
  Count all = 1;
  bool overflows = false;
  for (const Count factor : factors) overflows |= __builtin_mul_overflow(all, factor, &all);
  if (overflows || __builtin_add_overflow(total, all, &total) || total > Count{1} << 61)
    refuse("a rank's share of this step is too large to count; use a smaller batch or more ranks");
}

Count product(Factors factors) {
  Count total = 0;
  add(total, factors);
  return total;
}

Count size_of(const std::vector<Range>& ranges) {
  return std::accumulate(ranges.begin(), ranges.end(), Count{0},
                         [](Count sum, Range range) { return sum + range.size(); });
}

// An axis that a group shares: its size, this rank's part, and that of the next rank in the ring.
struct Cut {
  Ring ring;
  Count all;
  Count own;
  Count next;
};

class Counter {
 public:
  Counter(const Job& job, const Shape& batch, const Layout& layout, int rank)
      : model_(*job.model.config.graph),
        recipe_(job.recipe),
        layout_(layout),
        rank_(rank),
        batch_(batch),
        result_(placed_rank(layout, rank, batch[1])) {}

  ExplainedRank run() && {
    result_.samples = layout_.share(rank_, Axis::data, batch_[0]);
    std::vector<std::pair<Range, Count>> peers;  // The samples and positions of each expert rank.
    peers.reserve(ep_.size);
    for (int i = 0; i < ep_.size; ++i) {
      peers.emplace_back(layout_.share(ep_.peer(rank_, i), Axis::data, batch_[0]),
                         size_of(layout_.queries(ep_.peer(rank_, i), batch_[1])));
    }
    std::map<std::pair<Count, Count>, Count> sizes;
    for (int number = 0; number < layout_.micro_batches; ++number) {
      Count tokens = 0;
      for (const auto& [samples, positions] : peers)
        add(tokens, {layout_.micro_batch(samples, number).size(), positions});
      ++sizes[{layout_.micro_batch(result_.samples, number).size(), tokens}];
    }
    for (const auto& [size, times] : sizes) {
      std::tie(rows_, tokens_of_peers_) = size;
      times_ = times;
      count_passes();
    }
    times_ = 1;
    count_update();
    return std::move(result_);
  }

  void operator()(const graph::Norm&) {
    keep_inputs();
    if (!call_->features.is_split || call_->features.form != graph::Form::flat) return;
    for (const Phase phase : {forward, backward}) all_reduce(phase, tp_, {tokens(), f32_bytes});
  }

  void operator()(const graph::Column&) {
    enter_region(call_->inputs[0]);
    linear();
  }

  void operator()(const graph::Row&) {
    linear();
    leave_region();
  }

  // If column layers read its input too, every tensor rank computes its part of that gradient for
  // `require_common_terms`, and the first once more for the sum.
  void operator()(const graph::Replicated& op) {
    keep_inputs();
    bool is_twice = false;
    for (graph::ValueId id = section_->begin; id < section_->end; ++id)
      is_twice |= model_.calls[id].is<graph::Column>() && model_.calls[id].inputs == call_->inputs;
    is_twice &= tp_.size > 1 && result_.tp_index == 0 && !layout_.sequence_parallel &&
                (!op.is_wide || bytes_ == f32_bytes);  // A cast would round it first.
    multiply({rows_, positions_.own, width(input()), width(call_->features)}, is_twice ? 3 : 2);
    gather_weight(backward, call_->weights[0]);
  }

  void operator()(const graph::Attention&) {
    keep_inputs();
    const Count heads = layout_.share(rank_, Axis::tensor, input().parts[0].count).size();
    multiply({tokens(), queries_.all, heads, input().parts[0].width + input(2).parts[0].width});
    for (const int i : {1, 2}) {
      const graph::Pieces kv = input(i).parts[0];
      const Cut features = features_cut(input(i));
      gather(forward, queries_, {rows_, features.own, bytes_});
      const auto sizes = balanced_sizes(kv.count * kv.sharers, tp_.size);
      if (std::all_of(sizes.begin(), sizes.end(), [&](Count n) { return n % kv.sharers == 0; })) {
        scatter(backward, queries_, {rows_, features.own, bytes_});
      } else {  // Some rank borrows a head.
        gather(forward, features, {rows_, queries_.all, bytes_});
        scatter(backward, features, {rows_, queries_.all, bytes_});
        all_reduce(backward, queries_.ring, {rows_, queries_.all, features.own, bytes_});
      }
    }
    if (call_->inputs.size() < 4) return;
    const Count key = product({rows_, width(input(3)), bytes_});
    gather(forward, positions_, {key});
    gather(forward, queries_, {key});
    scatter(backward, queries_, {key});
    all_reduce(backward, tp_, {queries_.own, key});
  }

  void operator()(const graph::Experts& op) {
    const Count hidden = width(call_->features);
    if (layout_.sequence_parallel) enter_region(call_->inputs[0]);
    gather(forward, positions_, {rows_, model_.experts, op.is_sigmoid() ? f32_bytes : bytes_});
    gather(backward, positions_, {rows_, hidden, bytes_});
    send(forward, "all_gather", ep_, product({ep_.size - 1, model_.experts, 8}));
    for (const int i : {0, 1}) gather_weight(backward, call_->weights[i]);

    const Range own = balanced_range(model_.experts, ep_.size, result_.ep_index);
    const auto for_own_experts = [&](Count tokens) {
      return product({tokens, op.per_token, own.end}) / model_.experts -
             tokens * op.per_token * own.begin / model_.experts;
    };
    const Count arriving = for_own_experts(tokens_of_peers_);
    const Count middle = width(model_.weight(call_->weights[1]).features);
    multiply({arriving, 3, middle, hidden});
    add(kept_bytes_, {arriving, 2 * hidden + 3 * middle, bytes_});
    if (ep_.size > 1) basis_ = Basis::even_routing;
    for (const Phase phase : {forward, backward}) {
      all_reduce(phase, tp_, {arriving, hidden, bytes_});
      for (const Count copies : {tokens() * op.per_token, arriving}) {
        const Count travelling = std::max<Count>(copies - for_own_experts(tokens()), 0);
        send(phase, "all_to_all", ep_, product({travelling, hidden, bytes_}));
      }
    }
    basis_ = Basis::exact;
  }

  void operator()(const graph::TokenEmbedding&) { leave_region(); }
  void operator()(const graph::Activation&) { keep_inputs(); }
  void operator()(const graph::Softcap&) { keep_inputs(); }
  void operator()(const graph::PositionEmbedding&) {}
  void operator()(const graph::View&) {}
  void operator()(const graph::Part&) {}
  void operator()(const graph::Add&) {}
  void operator()(const graph::Scale&) {}
  void operator()(const graph::Dropout&) {}
  void operator()(const graph::Name&) {}

 private:
  // Forward and backward, for `times_` micro-batches of `rows_` samples.
  void count_passes() {
    const Count between_blocks =
        product({rows_, positions_.own, model_.token_table().shape[1], bytes_});
    Count kept = 0;
    Count largest_block = 0;
    for (const graph::Section& section : sections_of(model_, layout_, rank_)) {
      section_ = &section;
      const bool is_head = section_ == &model_.sections.back();
      is_recomputed_ = layout_.recompute && section.begin > 0 && !is_head;
      Count gathered = 0;
      for (graph::ValueId id = section.begin; id < section.end; ++id) {
        call_ = &model_.calls[id];
        for (const std::string& name : call_->weights) gathered += gather_weight(forward, name);
        std::visit(*this, call_->op);
      }
      if (is_head) {
        keep(section.output);
        for (int i = 0; i < 3; ++i) all_reduce(forward, tp_, {tokens(), f32_bytes});
      }
      most_gathered_ = std::max(most_gathered_, gathered);
      if (is_recomputed_) largest_block = std::max(largest_block, kept_bytes_);
      add(kept, {is_recomputed_ ? between_blocks : kept_bytes_});
      kept_bytes_ = 0;
      kept_ = entered_ = {};
    }
    is_recomputed_ = false;
    if (result_.pp_index + 1 < pp_.size) send(forward, "send", pp_, between_blocks);
    if (result_.pp_index > 0) send(backward, "send", pp_, between_blocks);
    add(largest_block, {kept, in_flight(layout_, result_.pp_index)});
    result_.peak[1] = std::max(result_.peak[1], largest_block);
  }

  void count_update() {
    const Ring ends{"ends", std::max(1, pp_.stride * (pp_.size - 1)), std::min(pp_.size, 2)};
    for (const auto& [name, user] : users_of(model_, sections_of(model_, layout_, rank_))) {
      const graph::Weight& weight = model_.weight(name);
      const bool is_tied = model_.is_tied && &weight == &model_.token_table();
      count_weight(weight, is_tied ? ends : is_summed_over_tensor(weight, layout_) ? tp_ : Ring{});
    }
    for (const Ring& ring : {dp_, pp_}) all_reduce(update, ring, {f32_bytes});  // The loss.
    for (const Ring& ring : {tp_, layout_.zero > 0 || ep_.size > 1 ? dp_ : Ring{}, pp_})
      all_reduce(update, ring, {f32_bytes});  // The gradient norm.
    result_.peak[0] = result_.parameter_bytes + result_.optimizer_bytes + most_gathered_;
    if (std::exchange(forward_passes_, 1) == 1) return;
    for (const Ring& ring : {dp_, pp_}) {  // The balancing loss's counts and probabilities.
      all_reduce(forward, ring, {model_.experts + 1, 8});
      all_reduce(forward, ring, {model_.experts, f32_bytes});
    }
  }

  // The `sharers` add up its gradient too.
  void count_weight(const graph::Weight& weight, const Ring& sharers) {
    const auto [rows, row] = rows_of(weight);
    const Count owned = layout_.zero > 0 ? rows.own : rows.all;
    const bool is_sharded = is_gathered(weight, rows.ring);
    const bool has_copy = !is_sharded && !weight.is_wide && bytes_ != f32_bytes;
    add(result_.parameter_bytes,
        {is_sharded ? owned : rows.all, row, f32_bytes + (has_copy ? bytes_ : 0)});
    if (weight.is_buffer) return;
    add(result_.optimizer_bytes, {owned, row, 2 * f32_bytes});
    add(result_.peak[2], {layout_.zero >= 2 ? owned : rows.all, row, f32_bytes});

    const bool adds_all = layout_.zero == 0 || (rows.all == 1 && sharers.size > 1);
    if (adds_all) {
      all_reduce(update, rows.ring, {rows.all, row, f32_bytes});
    } else {
      scatter(update, rows, {row, f32_bytes});
    }
    all_reduce(update, sharers, {adds_all ? rows.all : owned, row, f32_bytes});
    if (layout_.zero > 0 && !is_sharded) gather(update, rows, {row, f32_bytes});
    if (layout_.zero < 2 || layout_.reduction == Reduction::rounded) return;
    basis_ = Basis::each_micro_batch;
    times_ = layout_.micro_batches - 1;
    if (times_ > 0 || layout_.recompute) scatter(backward, rows, {row, f32_bytes});
    times_ = 1;
    basis_ = Basis::exact;
  }

  void linear() {
    keep_inputs();
    multiply({tokens(), width(input()), width(call_->features)});
    gather_weight(backward, call_->weights[0]);
    if (!recipe_.linear_format || !model_.is_linear_in_block(*call_)) return;

    // Ranks exchange the maxima of each operand, a stack of matrices, for each product with it.
    const BlockFormat format = block_format(*recipe_.linear_format, LinearOperand::input);
    const Count block = block_length(format);
    const auto quantize = [&](Phase phase, Count matrices, const Cut& across, const Cut& along) {
      if (format != BlockFormat::mxfp8 && format != BlockFormat::mxfp4) {
        for (const Cut& axis : {across, along}) all_reduce(phase, axis.ring, {matrices, f32_bytes});
      }
      if (block > 1)
        all_reduce(phase, along.ring,
                   {matrices, across.own, ceil_div(along.all, block), f32_bytes});
    };
    const Cut in = features_cut(input());
    const Cut out = features_cut(call_->features);
    quantize(forward, rows_, queries_, in);
    quantize(forward, 1, out, in);
    quantize(backward, 1, in, out);
    quantize(backward, rows_, queries_, out);
    quantize(backward, rows_, in, queries_);
    quantize(backward, rows_, out, queries_);
  }

  // Megatron's f, once for all the layers that read a value.
  void enter_region(graph::ValueId id) {
    if (!entered_.insert(id).second) return;
    const Count position = product({rows_, width(model_.calls[id].features), bytes_});
    if (!layout_.sequence_parallel) return all_reduce(backward, tp_, {queries_.own, position});
    gather(forward, positions_, {position});
    scatter(backward, positions_, {position});
  }

  // And its g.
  void leave_region() {
    const Count position = product({rows_, width(call_->features), bytes_});
    if (!layout_.sequence_parallel) return all_reduce(forward, tp_, {queries_.own, position});
    scatter(forward, positions_, {position});
    gather(backward, positions_, {position});
  }

  // Under ZeRO-3. Returns the bytes that this rank then has.
  Count gather_weight(Phase phase, const std::string& name) {
    if (layout_.zero < 3) return 0;
    const graph::Weight& weight = model_.weight(name);
    const auto [rows, row] = rows_of(weight);
    if (!is_gathered(weight, rows.ring)) return 0;
    const Count bytes = product({row, weight.is_wide ? f32_bytes : bytes_});
    gather(phase, rows, {bytes});
    return product({rows.all, bytes});
  }

  [[nodiscard]] bool is_gathered(const graph::Weight& weight, const Ring& replicas) const {
    return layout_.zero == 3 && replicas.size > 1 && !weight.is_buffer;
  }

  // How ZeRO would cut this rank's part of a weight, and the elements in a row.
  [[nodiscard]] std::pair<Cut, Count> rows_of(const graph::Weight& weight) const {
    const Shape shape = weight.held(layout_, rank_).local_shape();
    return {balanced(replica_ring(layout_, weight.is_of_experts), shape[0]),
            numel(without_axis(shape, 0))};
  }

  void keep_inputs() {
    for (const graph::ValueId id : call_->inputs) keep(id);
  }

  // For the backward pass.
  void keep(graph::ValueId id) {
    const graph::Features& features = model_.calls[id].features;
    const Count positions = features.is_split ? queries_.own : positions_.own;
    if (kept_.insert(id).second) add(kept_bytes_, {rows_, positions, width(features), bytes_});
  }

  // A product of so many multiplications, and those for its `gradients`.
  void multiply(Factors factors, int gradients = 2) {
    const Count flops = product({2, product(factors), times_});
    add(result_.forward_flops, {flops, forward_passes_});
    add(result_.matmul_flops, {flops, forward_passes_ + (is_recomputed_ ? 1 : 0) + gradients});
  }

  void all_reduce(Phase phase, const Ring& ring, Factors bytes) {
    (void)product({product(bytes), ring.size});  // Refuses what the cost would overflow on.
    send(phase, "all_reduce", ring, all_reduce_cost(product(bytes), ring.size));
  }

  // For these two, `bytes` are those of one index of the axis.
  void gather(Phase phase, const Cut& axis, Factors bytes) {
    send(phase, "all_gather", axis.ring, product({product(bytes), axis.all - axis.next}));
  }
  void scatter(Phase phase, const Cut& axis, Factors bytes) {
    send(phase, "reduce_scatter", axis.ring, product({product(bytes), axis.all - axis.own}));
  }

  void send(Phase phase, std::string_view call, const Ring& ring, Count bytes) {
    if (ring.size == 1) return;
    if (phase == forward && is_recomputed_) send(backward, call, ring, bytes);
    std::vector<Sends>& all = result_.sends;
    auto found = std::find_if(all.begin(), all.end(), [&](const Sends& s) {
      return s.phase == phase && s.basis == basis_ && s.call == call && s.ring.name == ring.name;
    });
    if (found == all.end()) {
      const auto is_later = [&](const Sends& s) { return s.phase > phase; };
      found =
          all.insert(std::find_if(all.begin(), all.end(), is_later), {phase, call, ring, basis_});
    }
    const Count calls = times_ * (phase == forward ? forward_passes_ : 1);
    found->calls += calls;
    add(found->bytes, {calls, bytes});
    add(result_.traffic.sent_bytes, {calls, bytes});
  }

  // `part` gives the size of a rank's part.
  [[nodiscard]] Cut cut(const Ring& ring, Count all, const auto& part) const {
    return {ring, all, part(rank_), part(ring.peer(rank_, (ring.index(rank_) + 1) % ring.size))};
  }
  [[nodiscard]] Cut balanced(const Ring& ring, Count all) const {
    return cut(ring, all,
               [&](int rank) { return balanced_range(all, ring.size, ring.index(rank)).size(); });
  }
  [[nodiscard]] Cut features_cut(const graph::Features& features) const {
    const bool has_heads = features.is_split && features.form != graph::Form::flat;
    return cut(features.is_split ? tp_ : Ring{}, features.size(), [&](int rank) {
      return size_of(features.held(layout_, rank)) * (has_heads ? features.parts[0].width : 1);
    });
  }
  [[nodiscard]] Count width(const graph::Features& features) const {
    return features.is_split ? features_cut(features).own : features.size();
  }
  [[nodiscard]] const graph::Features& input(int i = 0) const {
    return model_.input(*call_, i).features;
  }
  [[nodiscard]] Count tokens() const { return rows_ * queries_.own; }

  const graph::Graph& model_;
  const Recipe& recipe_;
  const Layout& layout_;
  int rank_;
  const Shape& batch_;
  ExplainedRank result_;
  Count bytes_ = goldshard::size_of(recipe_.dtype);
  Ring tp_{"tp", 1, layout_.tp};
  Ring dp_ = replica_ring(layout_);
  Ring ep_{"ep", layout_.tp, layout_.ep};
  Ring pp_{"pp", layout_.ranks() / layout_.pp, layout_.pp};
  // A row's positions over the context ranks, and this rank's over the ranks that share them.
  Cut queries_ = cut({"cp", layout_.tp, layout_.cp}, batch_[1],
                     [this](int rank) { return size_of(layout_.queries(rank, batch_[1])); });
  Cut positions_ = balanced(layout_.sequence_parallel ? tp_ : Ring{}, queries_.own);
  Count forward_passes_ = recipe_.router_loss != 0 ? 2 : 1;
  Count most_gathered_ = 0;

  Count times_ = 1;
  Count rows_ = 0;
  Count tokens_of_peers_ = 0;  // In this micro-batch on all expert ranks.
  Basis basis_ = Basis::exact;
  const graph::Section* section_ = nullptr;
  const graph::Call* call_ = nullptr;
  bool is_recomputed_ = false;
  std::set<graph::ValueId> entered_;
  std::set<graph::ValueId> kept_;
  Count kept_bytes_ = 0;
};

}  // namespace
}  // namespace counting

std::vector<ExplainedRank> count(const Job& job, const Shape& batch, const Layout& layout) {
  constexpr int most_ranks = 1 << 16;
  validate(layout, job.model.config);
  if (layout.ranks() > most_ranks)
    refuse("this layout has ", layout.ranks(), " ranks, but at most ", most_ranks, " are counted");
  std::vector<ExplainedRank> ranks(layout.ranks());
  parallel_for(layout.ranks(), 16, [&](Range some) {
    for (auto rank = static_cast<int>(some.begin); rank < some.end; ++rank)
      ranks[rank] = counting::Counter(job, batch, layout, rank).run();
  });
  for (int stage = 0; stage < layout.pp; ++stage)
    ranks[layout.peer(0, Axis::pipeline, stage)].phases = phases_of(job.recipe, layout, stage);
  return ranks;
}

}  // namespace goldshard
