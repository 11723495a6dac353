#include "optim/agreement.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "tensor/set_up.hpp"

namespace goldshard {
namespace {

constexpr char accepts = '+';
constexpr char refuses = '!';

std::string line_at(const std::string& lines, std::size_t position) {
  const std::size_t begin = lines.rfind('\n', position - 1) + 1;
  const std::string line = lines.substr(begin, lines.find('\n', position) - begin);
  return line.empty() ? "nothing more" : line;
}

}  // namespace

void agree(std::string_view who, const Group& group, const std::function<std::string()>& describe) {
  std::string mine;
  try {
    mine = text(accepts, "\n", describe());
  } catch (const InputError& error) {
    mine = text(refuses, error.what());
  }
  const auto all = all_gather_list(mine, group, who);
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank][0] == accepts) continue;
    refuse(who, group.size() > 1 ? text(", on rank ", rank) : "", ": ", all[rank].substr(1));
  }
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    const std::size_t position =
        std::mismatch(all[0].begin(), all[0].end(), all[rank].begin(), all[rank].end()).first -
        all[0].begin();
    throw CommError(text(who, ": the ranks disagree: rank 0 has ", line_at(all[0], position),
                         ", but rank ", rank, " has ", line_at(all[rank], position)));
  }
}

}  // namespace goldshard
