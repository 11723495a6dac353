#pragma once

#include "autodiff/node.hpp"

namespace goldshard {

/// Throws InputError if the graph would count a gradient once for each rank of a group, or would
/// leave out other ranks' parts of one. It needs no communication, and refuses only what is wrong
/// whatever the inputs and constants hold on other ranks.
void check_regions(const Tape& tape);

}  // namespace goldshard
