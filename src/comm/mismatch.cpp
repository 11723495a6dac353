#include "comm/mismatch.hpp"

#include <algorithm>

#include "comm/stalls.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

std::string describe_call(const Envelope& call) {
  if (is_point_to_point(call)) return std::string(call.name);
  return text(call.name, '(', call.arguments, ')');
}

}  // namespace

bool is_point_to_point(const Envelope& call) {
  return call.name == "send" || call.name == "receive" || call.name == "send_receive";
}

std::string differing_calls(const std::vector<Envelope>& calls, std::int64_t number,
                            const std::vector<int>& members) {
  std::vector<std::vector<int>> camps;  // Of ranks that made the same call.
  for (int rank = 0; rank < std::ssize(calls); ++rank) {
    auto camp = std::find_if(camps.begin(), camps.end(), [&](const auto& ranks) {
      return calls[ranks[0]] == calls[rank] && calls[ranks[0]].line == calls[rank].line;
    });
    if (camp == camps.end()) camp = camps.emplace(camp);
    camp->push_back(rank);
  }
  const bool same_collective = std::all_of(
      calls.begin(), calls.end(), [&](const Envelope& call) { return call.name == calls[0].name; });

  std::string out = same_collective ? text(calls[0].name, ", ") : "";
  out += text("call ", number, " of group \"", calls[0].group_name, "\": ");
  for (std::size_t i = 0; i < camps.size(); ++i) {
    const Envelope& call = calls[camps[i][0]];
    if (i > 0) out += i == 1 ? "; but " : "; and ";
    for (int& rank : camps[i]) rank = members.empty() ? rank : members[rank];
    out += rank_list(camps[i]);
    out += same_collective ? text(" passed ", call.arguments.empty() ? "nothing" : call.arguments)
                           : text(" called ", describe_call(call));
    if (!call.line.empty()) out += text(" at ", call.line);
  }
  return out;
}

std::string crossed_calls(int rank, const Envelope& mine, int peer, const Envelope& theirs) {
  const auto link = [](int from, int to, const Envelope& call) {
    return waits_for(from, to, text(describe_call(call), " of group \"", call.group_name, '"'));
  };
  const std::string here = link(rank, peer, mine);
  const std::string there = link(peer, rank, theirs);
  return deadlock(rank < peer ? here + there : there + here);
}

}  // namespace goldshard
