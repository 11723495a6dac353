#include <goldshard/comm/observer.hpp>

#include "comm/communicator.hpp"
#include "core/text.hpp"

namespace goldshard {

CommObserver::CommObserver(Group group, std::function<void(const CommEvent&)> listener)
    : group_(std::move(group)), listener_(std::move(listener)) {
  if (!listener_) refuse("CommObserver: the listener is empty");
  Endpoint& endpoint = *Communicator::membership_of(group_).endpoint;
  // A group that stands alone makes no calls, and threads may share it.
  if (endpoint.backend != nullptr) endpoint.listeners.push_back(&listener_);
}

CommObserver::~CommObserver() {
  auto& listeners = Communicator::membership_of(group_).endpoint->listeners;
  if (!listeners.empty()) std::erase(listeners, &listener_);
}

}  // namespace goldshard
