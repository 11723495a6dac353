#pragma once

#include <functional>
#include <string>
#include <string_view>

#include <goldshard/comm/group.hpp>

namespace goldshard {

/// Makes the ranks of `group` go on together or fail together. `describe` checks this rank's side
/// and returns lines that must be the same on all ranks. If it throws an InputError on any rank,
/// all throw that; if the lines differ, all throw a CommError that shows the first difference.
void agree(std::string_view who, const Group& group, const std::function<std::string()>& describe);

}  // namespace goldshard
