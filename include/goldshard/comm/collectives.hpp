#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/comm/group.hpp>
#include <goldshard/comm/reduce_op.hpp>
#include <goldshard/core/error.hpp>
#include <goldshard/tensor/tensor.hpp>

// Every rank of the group makes the same call, with the same shape, dtype and options unless a
// function says otherwise. If they differ, all get a CommError that lists who passed what. A `tag`
// names the tensor, which tells apart two calls that would otherwise look alike.
//
// For B bytes in `x` on rank r of n, `Traffic::sent_bytes` grows by what a ring would send:
// - all_reduce: 2 B (n - 1) / n, rounded down. A `Sum` that is rounded across ranks counts as one
//   all-reduce or reduce-scatter of its result.
// - reduce_scatter, all_to_all, and a scatter on its root: B less piece r.
// - all_gather: (n - 1) B. gather_tensor: all pieces but that of rank r + 1.
// - send: B. So do reduce and gather, except on the root, and broadcast, except on the rank before.
namespace goldshard {

/// The order in which a reduction adds. All ranks get the same bits under each.
enum class Algorithm {
  /// `exact`, or `ring` in a group with `Reduction::rounded`.
  automatic,
  /// The exact sum or average, rounded once.
  exact,
  /// Chunks pass from neighbour to neighbour, and every hop rounds to the dtype.
  ring,
  /// Pairs of ranks, then pairs of pairs; every hop rounds to the dtype.
  tree,
  /// Everyone adds everything in f32, in rank order.
  one_shot,
  /// Each rank adds one chunk in f32, starting from its own values.
  two_shot,
  /// The backend's own library: MPI's or NCCL's. An InputError where there is none.
  vendor,
};

[[nodiscard]] std::string to_string(Algorithm algorithm);

struct TagOptions {
  std::string tag = {};
};

struct RootOptions {
  int root = 0;
  std::string tag = {};
};

struct AllReduceOptions {
  ReduceOp op = ReduceOp::sum;
  Algorithm algorithm = Algorithm::automatic;
  std::string tag = {};
};

struct ReduceOptions {
  ReduceOp op = ReduceOp::sum;
  int root = 0;
  Algorithm algorithm = Algorithm::automatic;
  std::string tag = {};
};

struct ReduceScatterOptions {
  ReduceOp op = ReduceOp::sum;
  int axis = 0;
  /// How many indices of `axis` each rank gets. By default it must divide evenly.
  std::vector<std::int64_t> sizes = {};
  Algorithm algorithm = Algorithm::automatic;
  std::string tag = {};
};

struct ScatterOptions {
  /// How many indices of the axis each rank gets. By default it must divide evenly.
  std::vector<std::int64_t> sizes = {};
  int root = 0;
  std::string tag = {};
};

struct AllToAllOptions {
  int axis = 0;
  /// How many indices of `axis` this rank sends to each. Ranks that give it may differ in it, and
  /// in the size of `axis`. By default `axis` must divide evenly.
  std::vector<std::int64_t> sizes = {};
  std::string tag = {};
};

struct ReceiveOptions {
  std::string tag = {};
  /// Checked where given; a mismatch is an error on both ranks.
  std::optional<Shape> shape = {};
  std::optional<DType> dtype = {};
};

/// Combines the ranks' tensors element by element, for all of them.
[[nodiscard]] Tensor all_reduce(const Tensor& x, const Group& group,
                                const AllReduceOptions& options = {});
/// The same for the root alone.
[[nodiscard]] std::optional<Tensor> reduce(const Tensor& x, const Group& group,
                                           const ReduceOptions& options = {});
/// The same, with rank r getting piece r of an axis.
[[nodiscard]] Tensor reduce_scatter(const Tensor& x, const Group& group,
                                    const ReduceScatterOptions& options = {});

/// The average over the ranks, of one tensor or of each in a list.
[[nodiscard]] Tensor sync_gradients(const Tensor& gradient, const Group& group);
[[nodiscard]] std::vector<Tensor> sync_gradients(const std::vector<Tensor>& gradients,
                                                 const Group& group);

/// The root's `x`. The others pass its shape and dtype, with any values, here and in the scatters.
[[nodiscard]] Tensor broadcast(const Tensor& x, const Group& group,
                               const RootOptions& options = {});

/// Stacks the ranks' tensors to [size, ...], for all of them or for the root alone.
[[nodiscard]] Tensor all_gather(const Tensor& x, const Group& group,
                                const TagOptions& options = {});
[[nodiscard]] std::optional<Tensor> gather(const Tensor& x, const Group& group,
                                           const RootOptions& options = {});
/// The inverse of `gather`: rank r gets row r of the root's `x` [size, ...].
[[nodiscard]] Tensor scatter(const Tensor& x, const Group& group, const RootOptions& options = {});

/// Concatenates the ranks' tensors along `axis`, for all of them. They may differ on that axis.
[[nodiscard]] Tensor gather_tensor(const Tensor& x, const Group& group, int axis,
                                   const TagOptions& options = {});
/// The inverse of `gather_tensor`: rank r gets piece r of `axis` of the root's `x`.
[[nodiscard]] Tensor scatter_tensor(const Tensor& x, const Group& group, int axis,
                                    const ScatterOptions& options = {});

/// Piece j of rank i's `x` becomes piece i of rank j's result.
[[nodiscard]] Tensor all_to_all(const Tensor& x, const Group& group,
                                const AllToAllOptions& options = {});

/// Returns when every rank has arrived.
void barrier(const Group& group, const TagOptions& options = {});

/// Returns when rank `to` has reached its `receive`. Nothing is buffered, so two ranks that both
/// send first get an error here, where they might hang on GPUs.
void send(const Tensor& x, const Group& group, int to, const TagOptions& options = {});
[[nodiscard]] Tensor receive(const Group& group, int from, const ReceiveOptions& options = {});
/// Both at once, as a ring shift or a swap needs. The peers may use any of these three calls.
[[nodiscard]] Tensor send_receive(const Tensor& x, const Group& group, int to, int from,
                                  const TagOptions& sending = {},
                                  const ReceiveOptions& receiving = {});

}  // namespace goldshard
