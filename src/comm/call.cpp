#include "comm/call.hpp"

#include "comm/mismatch.hpp"
#include "core/text.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

// `f32[6, *], sum, tag "loss"`.
std::string format_arguments(const Signature& signature) {
  std::string out;
  const auto next = [&]() -> std::string& { return out.empty() ? out : out += ", "; };
  if (signature.shape != nullptr) {
    out = to_string(signature.dtype);
    out += '[';
    for (int axis = 0; axis < std::ssize(*signature.shape); ++axis) {
      if (axis > 0) out += ", ";
      out += axis == signature.free_axis ? "*" : std::to_string((*signature.shape)[axis]);
    }
    out += ']';
  }
  if (!signature.options.empty()) next() += signature.options;
  if (!signature.tag.empty()) next() += text("tag \"", signature.tag, '"');
  return out;
}

}  // namespace

Call::Call(Membership& group, Signature signature, std::optional<Time> resumed)
    : group_(group),
      signature_(std::move(signature)),
      arguments_(size() > 1 ? format_arguments(signature_) : std::string()),
      start_(resumed ? *resumed : group.now()) {
  // A group of one may be shared by threads, as a default argument or a constant is.
  if (!resumed && size() > 1) ++group_.calls;
}

Envelope Call::envelope() const {
  return {.group_id = group_.id,
          .group_name = group_.name,
          .name = signature_.name,
          .arguments = arguments_};
}

std::string Call::describe() const {
  return text(signature_.name, '(', arguments_, "), call ", group_.calls, " of group \"",
              group_.name, '"');
}

Message Call::message_for(int peer, const Tensor* x) const {
  return pack(group_.members[peer], envelope(), x);
}

void Call::exchange(std::vector<Message>& messages) const {
  group_.exchange(messages, [this] { return describe(); });
  for (const Message& message : messages) {
    if (envelope_of(message) != envelope()) report_mismatch(messages);
  }
}

void Call::report_mismatch(const std::vector<Message>& messages) const {
  const bool met_all = std::ssize(messages) == size() - 1;
  std::vector<Envelope> calls;
  for (const Message& message : messages) {
    const Envelope& theirs = calls.emplace_back(envelope_of(message));
    if (theirs == envelope()) continue;
    // Unless all ranks have met here, some cannot know of it, and the group cannot go on.
    if (!met_all || theirs.group_id != group_.id || is_point_to_point(theirs)) {
      group_.abort(crossed_calls(group_.members[rank()], envelope(), message.peer, theirs));
    }
  }
  calls.insert(calls.begin() + rank(), envelope());
  throw CommError(differing_calls(calls, group_.calls));
}

// Returns the other ranks' messages, in rank order.
template <class TensorFor>
std::vector<Message> Call::meet_all(TensorFor tensor_for) const {
  std::vector<Message> messages;
  messages.reserve(size() - 1);
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank()) messages.push_back(message_for(peer, tensor_for(peer)));
  }
  exchange(messages);
  return messages;
}

std::vector<Tensor> Call::with_own(const std::vector<Message>& messages, const Tensor& own) const {
  std::vector<Tensor> tensors;
  tensors.reserve(size());
  for (int peer = 0; peer < size(); ++peer) {
    tensors.push_back(peer == rank() ? own : tensor_of(messages[peer < rank() ? peer : peer - 1]));
  }
  return tensors;
}

void Call::agree() const {
  (void)meet_all([](int) { return nullptr; });
}

std::vector<Tensor> Call::all_gather(const Tensor& x) const {
  // A view with gaps is packed once, not once for each peer.
  const Tensor packed = size() > 1 ? contiguous(x) : x;
  return with_own(meet_all([&](int) { return &packed; }), packed);
}

std::vector<Tensor> Call::all_to_all(std::vector<Tensor> to_each) const {
  return with_own(meet_all([&](int peer) { return &to_each[peer]; }), to_each[rank()]);
}

std::vector<Tensor> Call::through_hubs(std::vector<Tensor> to_each) const {
  std::vector<Message> messages;
  for (int peer = 0; peer < std::ssize(to_each); ++peer) {
    if (peer != rank()) messages.push_back(message_for(peer, &to_each[peer]));
  }
  group_.exchange(messages, [this] { return describe(); });
  for (int i = 0; i < std::ssize(messages); ++i) {
    // Not all ranks can know of a mismatch, so the group cannot go on.
    if (const Envelope theirs = envelope_of(messages[i]); theirs != envelope())
      group_.abort(crossed_calls(group_.members[rank()], envelope(), messages[i].peer, theirs));
    to_each[i < rank() ? i : i + 1] = tensor_of(messages[i]);
  }
  return to_each;
}

std::vector<Tensor> Call::gather(const Tensor& x, int root) const {
  const auto messages = meet_all([&](int peer) { return peer == root ? &x : nullptr; });
  return rank() == root ? with_own(messages, x) : std::vector<Tensor>();
}

Tensor Call::scatter(const std::vector<Tensor>& to_each, int root) const {
  const auto messages =
      meet_all([&](int peer) { return rank() == root ? &to_each[peer] : nullptr; });
  return rank() == root ? to_each[root] : tensor_of(messages[root < rank() ? root : root - 1]);
}

void Call::send(const Tensor& x, int to) const {
  std::vector messages{message_for(to, &x)};
  exchange(messages);
}

Tensor Call::receive(int from) const {
  std::vector messages{message_for(from, nullptr)};
  exchange(messages);
  return tensor_of(messages[0]);
}

Tensor Call::shift(const Tensor& x) const {
  std::vector messages{message_for(neighbour(1), &x)};
  if (size() > 2) messages.push_back(message_for(neighbour(-1), nullptr));
  exchange(messages);
  return tensor_of(messages.back());
}

Buffer Call::vendor_reduce(VendorCall call, const Tensor& x) const {
  call.members = group_.members;
  call.dtype = x.dtype();
  std::optional<Buffer> result;
  if (size() > 1 || group_.endpoint->backend != nullptr) {
    result = group_.backend().vendor_reduce(call, x.buffer(), [this] { return describe(); });
  }
  if (!result) {
    refuse(signature_.name, ": this backend has no ", to_string(call.op), " of ", x.dtype(),
           " of its own; choose another algorithm than vendor");
  }
  return *std::move(result);
}

void Call::done(std::int64_t sent_bytes) const {
  group_.record(sent_bytes, [this] {
    return CommEvent{.name = std::string(signature_.name),
                     .shape = signature_.shape != nullptr ? *signature_.shape : Shape{0},
                     .dtype = signature_.dtype,
                     .tag = std::string(signature_.tag),
                     .start = start_};
  });
}

}  // namespace goldshard
