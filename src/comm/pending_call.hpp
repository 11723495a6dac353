#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "comm/envelope.hpp"
#include "comm/shared_world.hpp"

namespace goldshard {

/// A call that sends at once and receives later, as those of torch.distributed do. Each member
/// gives each a tensor, which is all that any collective needs.
struct PendingCall {
  std::string channel;  // The same on all members, and different for every other call.
  std::string group;
  std::vector<int> members;
  std::int64_t number = 0;
  std::string name, arguments, line;

  void begin(SharedBackend& backend, const std::vector<Tensor>& to_each);
  /// What each member gave. Throws InputError if their calls differ, and CommError if they cannot
  /// all come.
  [[nodiscard]] std::vector<Tensor> wait(SharedBackend& backend) const;

  Message own = {};
};

}  // namespace goldshard
