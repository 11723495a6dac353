#pragma once

#include <goldshard/autodiff/variable.hpp>
#include <goldshard/comm/collectives.hpp>
#include <goldshard/parallel/sharding.hpp>

// The ways into and out of a region in which each rank of a group does part of the work
// (Shoeybi et al. 2019; Korthikanti et al. 2022). All are collective, forward or backward, and on a
// group of one those in this table return `x`.
//
//     op               forward          backward
//     copy             nothing          all-reduce
//     reduce           all-reduce       nothing
//     scatter          keep own slice   all-gather
//     gather           all-gather       keep own slice
//     gather, copy     all-gather       reduce-scatter
//     reduce_scatter   reduce-scatter   all-gather
namespace goldshard {

/// Hands a replicated value to layers that each hold one shard of a weight.
///
/// Each shard yields only part of dL/dx, so backward marks those terms as partial over `group`.
/// They are added, with those of the other uses of `x`, when its gradient is rounded. So copy only
/// once: if a value is computed from the copy and copied again, as by a column layer, `backward`
/// throws InputError.
[[nodiscard]] Variable copy_to_region(const Variable& x, const Group& group,
                                      EqualTerms equal_terms = EqualTerms::error);

/// Adds the ranks' values. They are rounded already, so this gives a dense run's bits only where
/// one rank's value is all there is, as in a lookup. `RowParallelLinear` adds before rounding.
[[nodiscard]] Variable reduce_from_region(const Variable& x, const Group& group,
                                          Algorithm algorithm = Algorithm::automatic);

/// This rank's slice of a replicated value. If `x` has other uses, write it as a `slice` of
/// `copy_to_region`, which keeps the gradient one sum. A parameter is always treated so.
[[nodiscard]] Variable scatter_to_region(const Variable& x, const Group& group, int axis,
                                         Split split = Split::even);

/// The ranks' slices, joined along `axis`. They may differ in size.
[[nodiscard]] Variable gather_from_region(const Variable& x, const Group& group, int axis);

/// This rank's slice of the sum of the ranks' values.
[[nodiscard]] Variable reduce_scatter_to_region(const Variable& x, const Group& group, int axis,
                                                Split split = Split::even,
                                                Algorithm algorithm = Algorithm::automatic);

/// The sum or mean over an `axis` of which each rank holds a part, or over all axes. The parts may
/// differ in size, and all ranks get the dense result.
[[nodiscard]] Variable sum(const Variable& x, int axis, const Group& group);
[[nodiscard]] Variable sum(const Variable& x, const Group& group);
[[nodiscard]] Variable mean(const Variable& x, int axis, const Group& group);
[[nodiscard]] Variable mean(const Variable& x, const Group& group);

/// `all_to_all` of a tensor. In backward the gradient's terms travel the other way, unrounded, so
/// it is as harmless as a view.
[[nodiscard]] Variable all_to_all(const Variable& x, const Group& group,
                                  const AllToAllOptions& options = {});

}  // namespace goldshard
