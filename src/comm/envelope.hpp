#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <goldshard/comm/backend.hpp>
#include <goldshard/tensor/tensor.hpp>

namespace goldshard {

/// What a message says about the call that sent it. It rides in the header, so comparing calls
/// costs no rendezvous of its own.
struct Envelope {
  std::uint64_t group_id = 0;
  std::string_view group_name;
  std::string_view name;       // "all_reduce".
  std::string_view arguments;  // "f32[6], sum"; of a send, its tag.
  // What a receive asks for.
  std::string_view wanted_tag;
  std::string_view wanted_tensor;  // "f32[6]", "f32", "[6]" or nothing.
  std::string_view line;           // "model.py:12", if the call came from Python.

  /// Members may have given their group different names.
  friend bool operator==(const Envelope& a, const Envelope& b) {
    return a.group_id == b.group_id && a.name == b.name && a.arguments == b.arguments;
  }
};

/// `x` may be null, for a message that carries no tensor.
[[nodiscard]] Message pack(int peer, const Envelope& envelope, const Tensor* x);

/// The views point into the message's header.
[[nodiscard]] Envelope envelope_of(const Message& message);
[[nodiscard]] Tensor tensor_of(const Message& message);

}  // namespace goldshard
