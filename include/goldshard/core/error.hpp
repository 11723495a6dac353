#pragma once

#include <stdexcept>

namespace goldshard {

/// The base of everything that the library throws, apart from `std::bad_alloc`.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument, option or file that cannot be used. The message names it and says why.
class InputError : public Error {
 public:
  using Error::Error;
};

/// Ranks that disagree about a call, or a peer that failed, finished or is stuck.
class CommError : public Error {
 public:
  using Error::Error;
};

}  // namespace goldshard
