#include "optim/roll_call.hpp"

#include "comm/set_up.hpp"
#include "core/text.hpp"

namespace goldshard {

RollCall call_roll(std::string_view who, const std::vector<Share>& shares, const Group& data,
                   std::optional<std::int64_t> local_weight, MissingGradient policy) {
  // One letter for each share, and then the weight.
  std::string mine;
  for (const Share& share : shares) mine += share.parameter().grad_terms() ? 'y' : 'n';
  const auto answers = all_gather_text(text(mine, local_weight.value_or(1)), data, "gradients");

  RollCall roll{.present = std::vector<bool>(shares.size(), false)};
  std::vector<std::size_t> counting;
  for (std::size_t rank = 0; rank < answers.size(); ++rank) {
    const std::int64_t weight = std::stoll(answers[rank].substr(shares.size()));
    if (weight < 0) refuse(who, ": rank ", rank, " passed the negative weight ", weight);
    if (__builtin_add_overflow(roll.total_weight, weight, &roll.total_weight))
      refuse(who, ": the total of the ranks' weights overflows");
    if (weight > 0) counting.push_back(rank);
  }
  if (roll.total_weight == 0)
    refuse(who, ": the total weight is 0, so there is nothing to average");

  for (std::size_t i = 0; i < shares.size(); ++i) {
    for (const std::size_t rank : counting)
      roll.present[i] = roll.present[i] || answers[rank][i] == 'y';
    for (const std::size_t rank : counting) {
      if (!roll.present[i] || answers[rank][i] == 'y' || policy == MissingGradient::zero) continue;
      refuse(who, ": rank ", rank, " has no gradient for \"", shares[i].parameter().name(),
             "\", but other ranks have; MissingGradient::zero would count it as zeros");
    }
  }
  return roll;
}

}  // namespace goldshard
