#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/comm/backend.hpp>
#include <goldshard/comm/group.hpp>
#include <goldshard/comm/observer.hpp>

#include "tensor/reducer.hpp"

namespace goldshard {

/// What all the groups of one rank share.
struct Endpoint {
  Backend* backend = nullptr;  // Null in a group of one that stands alone, and after the run.
  Traffic traffic;
  std::vector<const std::function<void(const CommEvent&)>*> listeners;  // Of its `CommObserver`s.
  bool is_telling = false;  // Whether they are being called.
};

/// One rank's state in one group.
struct Membership {
  std::shared_ptr<Endpoint> endpoint;
  std::uint64_t id = 0;  // The same on all members, and different for every other group.
  std::string name;
  std::vector<int> members;
  int rank = 0;
  std::int64_t calls = 0;                                          // Collectives begun so far.
  std::optional<std::chrono::steady_clock::time_point> sum_start;  // Of an exact sum under way.

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }

  /// Throws CommError if the run is over.
  [[nodiscard]] Backend& backend() const;
  /// `Backend::exchange`, counting the bytes.
  void exchange(std::vector<Message>& messages, const DescribeCall& describe) const;
  /// For ranks that are too far out of step to go on: stops the world, and throws.
  [[noreturn]] void abort(const std::string& reason) const;

  /// The time, if anyone is observing.
  [[nodiscard]] std::chrono::steady_clock::time_point now() const;
  /// Counts a finished call, and completes `event` for the observers.
  void record(std::int64_t sent_bytes, const std::function<CommEvent()>& event) const;

  /// Throws an InputError that names `op` and `role` unless `peer` is a rank of this group.
  void check_rank(std::string_view op, std::string_view role, int peer) const;
};

using detail::Communicator;

/// What a `Group` points to: a membership, and a way of adding.
class detail::Communicator final : public Reducer {
 public:
  Communicator(std::shared_ptr<Membership> membership, Reduction reduction);

  [[nodiscard]] static Group world(std::shared_ptr<Endpoint> endpoint, Reduction reduction);
  /// The group that `reference` was made from.
  [[nodiscard]] static Group group_of(const GroupRef& reference);
  [[nodiscard]] static Membership& membership_of(const Group& group);
  [[nodiscard]] const std::shared_ptr<Membership>& membership() const { return membership_; }
  [[nodiscard]] Reduction reduction() const { return reduction_; }

  [[nodiscard]] int rank() const override { return membership_->rank; }
  [[nodiscard]] const std::vector<int>& members() const override { return membership_->members; }
  [[nodiscard]] bool is_exact() const override { return reduction_ == Reduction::exact; }
  [[nodiscard]] std::vector<Tensor> exchange(const SumCall& call,
                                             std::vector<Tensor> to_each) const override;
  void finish(const SumCall& call) const override;
  [[nodiscard]] const std::string& name() const override { return membership_->name; }
  [[nodiscard]] std::vector<Tensor> set_up(const Tensor& mine, std::string_view tag) const override;
  [[nodiscard]] Tensor add_rounded(const SumCall& call, const Tensor& share) const override;

 private:
  std::shared_ptr<Membership> membership_;
  Reduction reduction_;
};

}  // namespace goldshard
