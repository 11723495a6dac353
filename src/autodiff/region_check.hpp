#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "autodiff/node.hpp"

namespace goldshard {

/// The ops that use a copy, each with the groups whose ranks may all be doing the same there.
using PossibleRepeats = std::unordered_map<const Node*, std::vector<GroupRef>>;

/// Throws InputError if the graph would count a gradient once for each rank of a group, would
/// leave out other ranks' parts of one, or takes a rank's part for the whole tensor. It needs no
/// communication. It notes the inputs' `local_terms`, and returns what only values can decide.
[[nodiscard]] PossibleRepeats check_regions(const Tape& tape);

/// Whether each rank of `group` holds other elements of `input`, or adds its terms to the others'.
[[nodiscard]] bool is_declared(const Node& input, const GroupRef& group);
[[noreturn]] void refuse_undeclared(const Node& input, const LocalTerms& local);

/// `user` gives each rank of `group` its own gradient for the result of `exit`, which they share.
/// If only frozen weights suffer, they throw when their gradient is asked for.
void refuse_uncopied(const Node& exit, const GroupRef& group, std::string_view user);

}  // namespace goldshard
