#include "comm/pending_call.hpp"

#include "comm/mismatch.hpp"
#include "core/text.hpp"

namespace goldshard {

void PendingCall::begin(SharedBackend& backend, const std::vector<Tensor>& to_each) {
  const Envelope envelope{.group_name = group, .name = name, .arguments = arguments, .line = line};
  std::vector<Message> messages;
  for (std::size_t i = 0; i < members.size(); ++i) {
    Message& message = members[i] == backend.rank() ? own : messages.emplace_back();
    message = pack(members[i], envelope, &to_each.at(i));
  }
  backend.post(channel, messages);
}

std::vector<Tensor> PendingCall::wait(SharedBackend& backend) const {
  std::vector<Message> messages;
  for (const int member : members) {
    if (member != own.peer) messages.push_back({.peer = member});
  }
  backend.take(channel, messages, [this] {
    return text(name, '(', arguments, ") at ", line, ", call ", number, " of group \"", group, '"');
  });
  std::vector<Envelope> calls;
  std::vector<Tensor> tensors;
  auto next = messages.begin();
  for (const int member : members) {
    const Message& message = member == own.peer ? own : *next++;
    calls.push_back(envelope_of(message));
    tensors.push_back(tensor_of(message));
  }
  for (const Envelope& call : calls) {
    if (call != calls[0]) refuse(differing_calls(calls, number, members));
  }
  return tensors;
}

}  // namespace goldshard
