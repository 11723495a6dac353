#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <goldshard/comm/group.hpp>

namespace goldshard {

/// Every rank's text, for agreeing on a set-up. It is neither counted as sent nor observed.
[[nodiscard]] std::vector<std::string> all_gather_text(const std::string& mine, const Group& group,
                                                       std::string_view tag);

}  // namespace goldshard
