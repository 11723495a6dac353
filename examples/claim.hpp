#pragma once

#include <cstdlib>
#include <iostream>
#include <string>

/// Prints a statement, and fails the example unless it holds.
template <class Verdict>
void claim(const std::string& statement, const Verdict& holds) {
  std::cout << (holds ? "ok: " : "NOT TRUE: ") << statement << '\n';
  if (!holds) std::exit(EXIT_FAILURE);
}
