#include "compare/replicas.hpp"

#include <algorithm>

#include <goldshard/testing/same_bits.hpp>

#include "compare/failures.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

// Tensor ranks and stages compute their copies apart, and may round them differently.
bool are_replicas(const Piece& a, const Piece& b, const Layout& layout) {
  const auto agree_on = [&](Axis axis) {
    return layout.index(a.rank % layout.ranks(), axis) ==
           layout.index(b.rank % layout.ranks(), axis);
  };
  return a.slice == b.slice && agree_on(Axis::tensor) && agree_on(Axis::pipeline);
}

std::optional<FailedTensor> first_difference(const Dump& dump, const Judgement& judgement,
                                             const Layout& layout) {
  const std::vector<Piece>& pieces = dump.pieces(judgement.name);
  for (const Piece& piece : pieces) {
    const Piece& twin = *std::find_if(pieces.begin(), pieces.end(), [&](const Piece& other) {
      return are_replicas(other, piece, layout) && dump.dtype(other) == dump.dtype(piece);
    });
    if (&twin == &piece) continue;
    const Tensor own = dump.read(piece);
    const Tensor other = dump.read(twin);
    if (same_bits(own, other).differing == 0) continue;
    const Evidence evidence{piece.rank, piece.slice, own, {other}, bitwise_mismatch(own, other)};
    if (!evidence.mismatch.fails()) continue;  // NaNs may have other bits.
    return FailedTensor{
        {judgement.name, piece.rank, evidence.mismatch},
        cause::replicas_differ,
        text("Ranks ", twin.rank, " and ", piece.rank, " are data-parallel replicas, but ",
             evidence.mismatch.outliers, " of their ", own.numel(),
             " elements differ. Each is right to within rounding, but the replicas will drift "
             "apart."),
        example_of(evidence)};
  }
  return std::nullopt;
}

}  // namespace

void require_equal_replicas(const Dump& dump, Comparison& result) {
  std::ptrdiff_t earlier = 0;
  for (Judgement& each : result.tensors) {
    if (!each.mismatch.fails() && graph::parameter_of(each.name).value_or(each.name) != each.name) {
      const auto found = first_difference(dump, each, result.manifest.layout);
      if (found)
        each = result.failures.insert(result.failures.begin() + earlier, *found)->judgement;
    }
    earlier += each.mismatch.fails() ? 1 : 0;
  }
}

}  // namespace goldshard
