#include <algorithm>

#include <goldshard/comm/group.hpp>

#include "comm/call.hpp"
#include "comm/communicator.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

// The finalizer of SplitMix64, applied to the two in turn.
std::uint64_t mix(std::uint64_t id, std::int64_t value) {
  id += 0x9e3779b97f4a7c15U * (static_cast<std::uint64_t>(value) + 1);
  id = (id ^ (id >> 30)) * 0xbf58476d1ce4e5b9U;
  id = (id ^ (id >> 27)) * 0x94d049bb133111ebU;
  return id ^ (id >> 31);
}

}  // namespace

Group::Group() : Group(Communicator::world(std::make_shared<Endpoint>(), Reduction::exact)) {}

Group::Group(std::shared_ptr<const Communicator> communicator)
    : communicator_(std::move(communicator)) {}

int Group::rank() const {
  return communicator_->rank();
}

int Group::size() const {
  return communicator_->size();
}

const std::string& Group::name() const {
  return communicator_->membership()->name;
}

const std::vector<int>& Group::members() const {
  return communicator_->members();
}

// A subgroup is only a list of world ranks and an id, so the backend takes no part in this.
Group Group::split(int color, int key, std::string name) const {
  Membership& parent = *communicator_->membership();
  const std::vector<Tensor> choices =
      Call(parent, {.name = "split"}).all_gather(Tensor::from_vector<int>({2}, {color, key}));

  std::vector<std::pair<int, int>> order;  // Key, and rank in the parent.
  for (int peer = 0; peer < size(); ++peer) {
    const std::vector<int> choice = choices[peer].to_vector<int>();
    if (choice[0] == color) order.emplace_back(choice[1], peer);
  }
  std::sort(order.begin(), order.end());

  auto child = std::make_shared<Membership>();
  child->endpoint = parent.endpoint;
  child->id = mix(mix(parent.id, parent.calls), color);
  child->name = name.empty() ? text(parent.name, '/', color) : std::move(name);
  for (const auto& entry : order) {
    if (entry.second == rank()) child->rank = child->size();
    child->members.push_back(parent.members[entry.second]);
  }
  return Group(std::make_shared<Communicator>(std::move(child), reduction()));
}

Reduction Group::reduction() const {
  return communicator_->reduction();
}

Group Group::with_reduction(Reduction reduction) const {
  if (reduction == this->reduction()) return *this;
  return Group(std::make_shared<Communicator>(communicator_->membership(), reduction));
}

Traffic Group::traffic() const {
  return communicator_->membership()->endpoint->traffic;
}

Group::operator GroupRef() const {
  return Reducer::wrap(communicator_);
}

}  // namespace goldshard
