#include <goldshard/tensor/group_ref.hpp>

#include "tensor/reducer.hpp"

namespace goldshard {

GroupRef::GroupRef(std::shared_ptr<const Reducer> reducer) : reducer_(std::move(reducer)) {}

int GroupRef::rank() const {
  return reducer_->rank();
}
int GroupRef::size() const {
  return reducer_->size();
}
const std::vector<int>& GroupRef::members() const {
  return reducer_->members();
}

}  // namespace goldshard
