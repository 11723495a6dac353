#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "comm/envelope.hpp"

// The wording of errors about ranks that make different calls.
namespace goldshard {

[[nodiscard]] bool is_point_to_point(const Envelope& call);

/// Lists who passed what. `calls` holds one for each rank of the group. Given `members`,
/// ranks are named as those.
[[nodiscard]] std::string differing_calls(const std::vector<Envelope>& calls, std::int64_t number,
                                          const std::vector<int>& members = {});

/// For two ranks of the world that wait for each other in calls that cannot meet.
[[nodiscard]] std::string crossed_calls(int rank, const Envelope& mine, int peer,
                                        const Envelope& theirs);

}  // namespace goldshard
