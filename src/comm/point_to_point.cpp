// Sends and receives. Two ranks swap one message each way, which says what the rank offers and
// what it wants, so both come to the same verdict.

#include <goldshard/comm/collectives.hpp>

#include "comm/communicator.hpp"
#include "comm/envelope.hpp"
#include "comm/mismatch.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

bool sends(const Envelope& call) {
  return call.name == "send" || call.name == "send_receive";
}

bool receives(const Envelope& call) {
  return call.name == "receive" || call.name == "send_receive";
}

std::string tagged(std::string_view tensor, std::string_view tag) {
  return tag.empty() ? text(tensor, " without a tag") : text(tensor, " with tag \"", tag, '"');
}

// A send, a receive or both, of which the halves are struck off as they find their partners.
class Transfer {
 public:
  Transfer(const Group& group, std::string_view name)
      : group_(Communicator::membership_of(group)), name_(name) {}

  void add_send(const Tensor& x, int to, const TagOptions& options) {
    group_.check_rank(name_, "destination", to);
    to_ = to;
    outgoing_ = &x;
    send_tag_ = options.tag;
  }

  void add_receive(int from, const ReceiveOptions& options) {
    group_.check_rank(name_, "source", from);
    from_ = from;
    receive_tag_ = options.tag;
    if (options.dtype) wanted_ = to_string(*options.dtype);
    if (options.shape) wanted_ += to_string(*options.shape);
  }

  Tensor run() {
    if (to_ == group_.rank || from_ == group_.rank) return keep();
    start_ = group_.now();
    // A peer may answer both halves with a `send` and a `receive`, which takes a second round.
    while (to_ != none || from_ != none) {
      std::vector<int> peers;
      if (to_ != none) peers.push_back(to_);
      if (from_ != none && from_ != to_) peers.push_back(from_);
      std::vector<Message> messages;
      messages.reserve(peers.size());
      for (const int peer : peers) {
        messages.push_back(
            pack(group_.members[peer], envelope_for(peer), peer == to_ ? outgoing_ : nullptr));
      }
      group_.exchange(messages, [this] { return text(name_, " of group \"", group_.name, '"'); });
      for (std::size_t i = 0; i < peers.size(); ++i) meet(peers[i], messages[i]);
    }
    return incoming_;
  }

 private:
  static constexpr int none = -1;

  [[nodiscard]] Envelope envelope_for(int peer) const {
    return {.group_id = group_.id,
            .group_name = group_.name,
            .name = peer != to_ ? "receive" : (peer != from_ ? "send" : "send_receive"),
            .arguments = send_tag_,
            .wanted_tag = receive_tag_,
            .wanted_tensor = wanted_};
  }

  // A ring shift in a group of one.
  [[nodiscard]] Tensor keep() const {
    if (to_ != from_) {
      refuse(name_, ": rank ", group_.rank, " of group \"", group_.name,
             "\" names itself as its peer, and would wait for ever");
    }
    check(*outgoing_, to_, envelope_for(to_), to_, envelope_for(to_));
    return *outgoing_;
  }

  void meet(int peer, const Message& message) {
    const Envelope mine = envelope_for(peer);
    const Envelope theirs = envelope_of(message);
    const bool sent = sends(mine) && receives(theirs);
    const bool received = receives(mine) && sends(theirs);
    if (theirs.group_id != group_.id || !(sent || received)) {
      group_.abort(crossed_calls(group_.members[group_.rank], mine, message.peer, theirs));
    }
    if (sent) {
      check(*outgoing_, group_.rank, mine, peer, theirs);
      record("send", peer, *outgoing_, send_tag_, outgoing_->byte_count());
      to_ = none;
    }
    if (received) {
      incoming_ = tensor_of(message);
      check(incoming_, peer, theirs, group_.rank, mine);
      record("receive", peer, incoming_, receive_tag_, 0);
      from_ = none;
    }
  }

  void check(const Tensor& x, int sender, const Envelope& offer, int receiver,
             const Envelope& request) const {
    const std::string_view wanted = request.wanted_tensor;
    const bool fits = wanted.empty() || wanted == describe(x) || wanted == to_string(x.dtype()) ||
                      wanted == to_string(x.shape());
    if (fits && offer.arguments == request.wanted_tag) return;
    throw CommError(text("send and receive in group \"", group_.name, "\": rank ", sender, " sent ",
                         tagged(describe(x), offer.arguments), ", but rank ", receiver,
                         " expected ",
                         tagged(wanted.empty() ? "a tensor" : wanted, request.wanted_tag)));
  }

  void record(const char* name, int peer, const Tensor& x, std::string_view tag,
              std::int64_t bytes) const {
    group_.record(bytes, [&] {
      return CommEvent{.name = name,
                       .peer = peer,
                       .shape = x.shape(),
                       .dtype = x.dtype(),
                       .tag = std::string(tag),
                       .start = start_};
    });
  }

  const Membership& group_;
  std::string_view name_;
  std::chrono::steady_clock::time_point start_;
  int to_ = none;
  const Tensor* outgoing_ = nullptr;
  std::string_view send_tag_;
  int from_ = none;
  Tensor incoming_;
  std::string_view receive_tag_;
  std::string wanted_;
};

}  // namespace

void send(const Tensor& x, const Group& group, int to, const TagOptions& options) {
  Transfer transfer(group, "send");
  transfer.add_send(x, to, options);
  transfer.run();
}

Tensor receive(const Group& group, int from, const ReceiveOptions& options) {
  Transfer transfer(group, "receive");
  transfer.add_receive(from, options);
  return transfer.run();
}

Tensor send_receive(const Tensor& x, const Group& group, int to, int from,
                    const TagOptions& sending, const ReceiveOptions& receiving) {
  Transfer transfer(group, "send_receive");
  transfer.add_send(x, to, sending);
  transfer.add_receive(from, receiving);
  return transfer.run();
}

}  // namespace goldshard
