#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/communicator.hpp"
#include "comm/envelope.hpp"

namespace goldshard {

/// What the ranks of a collective must agree on. It points into the caller's arguments.
struct Signature {
  std::string_view name;
  const Shape* shape = nullptr;  // Null if the call takes no tensor.
  DType dtype = DType::f32;
  std::optional<int> free_axis = {};  // An axis on which the ranks may differ.
  std::string options = {};           // "sum, root 1".
  std::string_view tag = {};
};

/// One collective, while it runs. Ranks are numbered within the group.
///
/// Its first step must be one that meets every rank: `agree`, `all_gather`, `all_to_all`, `gather`
/// or `scatter`. Then all ranks see all calls, and a mismatch throws the same error on each.
class Call {
 public:
  using Time = std::chrono::steady_clock::time_point;

  /// With `resumed`, a further step of the call that started then.
  Call(Membership& group, Signature signature, std::optional<Time> resumed = {});

  [[nodiscard]] int rank() const { return group_.rank; }
  [[nodiscard]] int size() const { return group_.size(); }
  /// The rank `steps` places after this one, or before it, round the ring.
  [[nodiscard]] int neighbour(int steps) const {
    return (rank() + steps % size() + size()) % size();
  }
  [[nodiscard]] Time start() const { return start_; }

  void agree() const;
  [[nodiscard]] std::vector<Tensor> all_gather(const Tensor& x) const;
  [[nodiscard]] std::vector<Tensor> all_to_all(std::vector<Tensor> to_each) const;
  /// The same with only the first ranks, as many as there are tensors. Those meet all.
  [[nodiscard]] std::vector<Tensor> through_hubs(std::vector<Tensor> to_each) const;
  /// Empty except on the root.
  [[nodiscard]] std::vector<Tensor> gather(const Tensor& x, int root) const;
  /// Only the root's `to_each` is read.
  [[nodiscard]] Tensor scatter(const std::vector<Tensor>& to_each, int root) const;

  // Later steps, between neighbours.
  void send(const Tensor& x, int to) const;
  [[nodiscard]] Tensor receive(int from) const;
  /// Sends to the next rank of the ring, and receives from the previous one.
  [[nodiscard]] Tensor shift(const Tensor& x) const;

  /// Hands the reduction to the backend's own library. Throws InputError if that lacks it.
  [[nodiscard]] Buffer vendor_reduce(VendorCall call, const Tensor& x) const;

  /// Counts the call, and tells the observer.
  void done(std::int64_t sent_bytes) const;

 private:
  [[nodiscard]] Envelope envelope() const;
  [[nodiscard]] std::string describe() const;
  [[nodiscard]] Message message_for(int peer, const Tensor* x) const;
  template <class TensorFor>
  [[nodiscard]] std::vector<Message> meet_all(TensorFor tensor_for) const;
  [[nodiscard]] std::vector<Tensor> with_own(const std::vector<Message>& messages,
                                             const Tensor& own) const;
  void exchange(std::vector<Message>& messages) const;
  [[noreturn]] void report_mismatch(const std::vector<Message>& messages) const;

  Membership& group_;
  Signature signature_;
  std::string arguments_;
  Time start_;
};

}  // namespace goldshard
