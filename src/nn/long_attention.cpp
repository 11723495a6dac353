// Attention for long rows: a block of one head's queries at a time, with only the keys that they
// see.

#include <algorithm>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "nn/attention_block.hpp"
#include "tensor/blocks.hpp"

namespace goldshard {
namespace {

// Heads are counted through all samples.
Slice scores_of_head(const Shape& scores, std::int64_t head) {
  const std::int64_t sample = head / scores[1];
  return Slice(scores)
      .with(0, Range{sample, sample + 1})
      .with(1, Range{head % scores[1], head % scores[1] + 1});
}

// From the first key that one of the queries sees to the last.
Slice with_seen_keys(const AttentionInputs& in, std::int64_t head, Range queries) {
  const Range band{in.keys_of(queries.begin).begin, in.keys_of(queries.end - 1).end};
  Slice part = scores_of_head(in.scores(), head).with(2, queries).with(3, band);
  if (!in.options.mask && !in.options.bias && !in.options.documents) return part;
  return part.narrow(3, seen_keys(in.visible(part)));
}

// Calls `visit(part, query, key)`, with the part's first query and key counted through all heads.
template <class Visit>
void for_each_block(const AttentionInputs& in, std::int64_t queries_at_once, Visit visit) {
  const Shape scores = in.scores();
  const std::int64_t blocks = ceil_div(scores[2], queries_at_once);
  parallel_for(scores[0] * scores[1] * blocks, 1, [&](Range range) {
    const std::int64_t head = range.begin / blocks;
    // The widest come first, so that threads end together.
    const std::int64_t first = (blocks - 1 - range.begin % blocks) * queries_at_once;
    const Slice part =
        with_seen_keys(in, head, {first, std::min(first + queries_at_once, scores[2])});
    visit(part, head * scores[2] + first, head * scores[3] + part.ranges(3)[0].begin);
  });
}

// Every block reads its head's keys and values again, so for one pass they are put side by side.
AttentionInputs ready_for_blocks(AttentionInputs in) {
  in.k = contiguous(in.k);
  in.v = contiguous(in.v);
  return in;
}

std::int64_t forward_flops(const AttentionInputs& in) {
  return 2 * numel(in.scores()) * (in.k.size(3) + in.v.size(3));
}

std::vector<Sum> backward_in_blocks(AttentionInputs in, const AttentionBlock::Rows& rows,
                                    const Tensor& dy, std::int64_t queries_at_once) {
  const CountedAs counted(2 * forward_flops(in));
  in.is_finite = in.is_finite && all(is_finite(dy));
  const std::int64_t width = in.q.size(3);
  SumInBlocks dq(in.q.shape());
  SumInBlocks dk(in.k.shape());
  SumInBlocks dv(in.v.shape());
  const TensorInBlocks centres(rows.top.shape(), DType::f32);
  const AttentionInputs ready = ready_for_blocks(in);
  for_each_block(in, queries_at_once, [&](const Slice& part, std::int64_t query, std::int64_t key) {
    const AttentionBlock::Backward terms = AttentionBlock(ready, part, &rows).backward(dy);
    dq.add(query * width, terms.dq);
    dk.add(key * width, terms.dk);
    dv.add(key * in.v.size(3), terms.dv);
    centres.put(query, terms.centre);
  });

  // One row of the scores has all the addends of a query's gradient, and one column a key's.
  const auto line = [=, centre = centres.tensor()](int axis, std::int64_t index) {
    const std::int64_t size = in.scores()[axis];
    const Slice part =
        scores_of_head(in.scores(), index / size).with(axis, Range{index % size, index % size + 1});
    return AttentionBlock(in, part, &rows).backward(dy, &centre);
  };
  std::vector gradients{dq.finish(width, [=](std::int64_t query) { return line(2, query).dq; }),
                        dk.finish(width, [=](std::int64_t key) { return line(3, key).dk; }),
                        dv.finish(in.v.size(3), [=](std::int64_t key) { return line(3, key).dv; })};
  if (in.sinks) gradients.push_back(sinks_gradient(*in.sinks, rows, centres.tensor()));
  return gradients;
}

}  // namespace

Range seen_keys(const Tensor& visible) {
  const auto seen = max(visible, -2).to_vector<std::uint8_t>();
  const std::int64_t first = std::find(seen.begin(), seen.end(), 1) - seen.begin();
  const std::int64_t end = seen.rend() - std::find(seen.rbegin(), seen.rend(), 1);
  return first < end ? Range{first, end} : Range{0, 1};
}

Attended attend_in_blocks(AttentionInputs in, std::int64_t queries_at_once) {
  in.is_finite = all(is_finite(in.q)) && all(is_finite(in.k)) && all(is_finite(in.v));
  const CountedAs counted(forward_flops(in));
  const TensorInBlocks output(with_size(in.q.shape(), 3, in.v.size(3)), in.q.dtype());
  const TensorInBlocks top(with_size(in.q.shape(), 3, 1), DType::f32);
  const TensorInBlocks total(top.tensor().shape(), DType::f32);
  const AttentionInputs ready = ready_for_blocks(in);
  for_each_block(in, queries_at_once, [&](const Slice& part, std::int64_t query, std::int64_t) {
    const AttentionBlock block(ready, part);
    output.put(query * in.v.size(3), block.output());
    top.put(query, block.rows().top);
    total.put(query, block.rows().total);
  });
  return {output.tensor(),
          [=, rows = AttentionBlock::Rows{top.tensor(), total.tensor()}](const Tensor& dy) {
            return backward_in_blocks(in, rows, dy, queries_at_once);
          }};
}

}  // namespace goldshard
