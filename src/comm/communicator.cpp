#include "comm/communicator.hpp"

#include <memory>
#include <numeric>
#include <utility>

#include <goldshard/tensor/views.hpp>

#include "comm/algorithms.hpp"
#include "comm/call.hpp"
#include "comm/ring_cost.hpp"
#include "core/meter.hpp"
#include "core/rank_mark.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

Signature signature_of(const SumCall& call, std::string_view kind) {
  std::string options(kind);
  if (call.axis) {
    options +=
        text(", axis ", call.unswapped ? call.unswapped->axis : *call.axis, ", sizes ", call.sizes);
  }
  return {.name = call.axis ? "reduce_scatter" : "all_reduce",
          .shape = call.unswapped ? &call.unswapped->shape : &call.shape,
          .dtype = call.dtype,
          .options = std::move(options),
          .tag = call.tag};
}

std::int64_t ring_cost(const SumCall& call, const Membership& group) {
  const std::int64_t bytes = numel(call.shape) * size_of(call.dtype);
  return call.axis ? all_but_own_piece(bytes, call.sizes, group.rank)
                   : all_reduce_cost(bytes, group.size());
}

}  // namespace

Backend& Membership::backend() const {
  if (endpoint->backend == nullptr) {
    throw CommError(text("group \"", name, "\" was used after its run_ranks had returned"));
  }
  return *endpoint->backend;
}

void Membership::exchange(std::vector<Message>& messages, const DescribeCall& describe) const {
  if (messages.empty()) return;
  ++exchanges_so_far();
  // Threads share a payload, but it counts as each one's memory, as it would between processes.
  for (auto& [peer, header, payload] : messages) {
    endpoint->traffic.exchanged_bytes += payload.size;
    payload.data = Metered::uncounted(payload.data);
  }
  backend().exchange(messages, describe);
  for (auto& [peer, header, payload] : messages)
    payload.data = Metered::counted(std::const_pointer_cast<std::byte>(payload.data), payload.size);
}

void Membership::abort(const std::string& reason) const {
  backend().abort({.rank = members[rank], .message = reason});
  throw CommError(reason);
}

std::chrono::steady_clock::time_point Membership::now() const {
  using Clock = std::chrono::steady_clock;
  return endpoint->listeners.empty() ? Clock::time_point() : Clock::now();
}

void Membership::record(std::int64_t sent_bytes, const std::function<CommEvent()>& event) const {
  if (size() == 1) return;
  endpoint->traffic.sent_bytes += sent_bytes;
  if (endpoint->listeners.empty()) return;
  CommEvent whole = event();
  whole.group = name;
  whole.group_size = size();
  whole.sent_bytes = sent_bytes;
  whole.end = now();
  whole.number = calls;
  if (std::exchange(endpoint->is_telling, true))
    refuse("CommObserver: a listener must not communicate");
  try {
    for (const auto* listener : endpoint->listeners) (*listener)(whole);
  } catch (...) {
    endpoint->is_telling = false;
    throw;
  }
  endpoint->is_telling = false;
}

void Membership::check_rank(std::string_view op, std::string_view role, int peer) const {
  if (peer >= 0 && peer < size()) return;
  refuse(op, ": the ", role, " is ", peer, ", but group \"", name, "\" has ranks 0 to ",
         size() - 1);
}

Communicator::Communicator(std::shared_ptr<Membership> membership, Reduction reduction)
    : membership_(std::move(membership)), reduction_(reduction) {}

Group Communicator::world(std::shared_ptr<Endpoint> endpoint, Reduction reduction) {
  const Backend* backend = endpoint->backend;
  auto world = std::make_shared<Membership>();
  world->endpoint = std::move(endpoint);
  world->name = "world";
  world->members.resize(backend != nullptr ? backend->size() : 1);
  std::iota(world->members.begin(), world->members.end(), 0);
  world->rank = backend != nullptr ? backend->rank() : 0;
  return Group(std::make_shared<Communicator>(std::move(world), reduction));
}

Group Communicator::group_of(const GroupRef& reference) {
  const auto& known = dynamic_cast<const Communicator&>(Reducer::of(reference));
  return Group(std::make_shared<Communicator>(known.membership_, known.reduction_));
}

Membership& Communicator::membership_of(const Group& group) {
  return *group.communicator_->membership_;
}

std::vector<Tensor> Communicator::exchange(const SumCall& call, std::vector<Tensor> to_each) const {
  // If this step throws, the sum is over.
  const auto start = std::exchange(membership_->sum_start, std::nullopt);
  const Call step(*membership_, signature_of(call, "the terms of a Sum"), start);
  std::vector<Tensor> from_each =
      call.hubs ? step.through_hubs(std::move(to_each)) : step.all_to_all(std::move(to_each));
  membership_->sum_start = step.start();
  return from_each;
}

void Communicator::finish(const SumCall& call) const {
  const auto start = std::exchange(membership_->sum_start, std::nullopt);
  Call(*membership_, signature_of(call, {}), start).done(ring_cost(call, *membership_));
}

std::vector<Tensor> Communicator::set_up(const Tensor& mine, std::string_view tag) const {
  return Call(*membership_, {.name = "set-up", .tag = tag}).all_gather(mine);
}

Tensor Communicator::add_rounded(const SumCall& call, const Tensor& share) const {
  const Call ring(*membership_, signature_of(call, "the rounded shares of a Sum"));
  ring.agree();
  Tensor result =
      call.axis ? ring_reduce_scatter(ring, split(share, *call.axis, call.sizes), ReduceOp::sum)
                : ring_all_reduce(ring, share, ReduceOp::sum);
  ring.done(ring_cost(call, *membership_));
  return result;
}

}  // namespace goldshard
