#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <goldshard/tensor/group_ref.hpp>
#include <goldshard/tensor/tensor.hpp>

#include "tensor/reducer.hpp"

// How ranks compare notes. These calls are neither counted as sent nor observed.
namespace goldshard {

using Numbers = std::vector<std::int64_t>;

/// Every rank's `mine`: `Numbers`, or a `std::string`.
template <class List>
[[nodiscard]] std::vector<List> all_gather_list(const List& mine, const GroupRef& group,
                                                std::string_view tag) {
  using Item = typename List::value_type;
  const auto size = static_cast<std::int64_t>(mine.size() * sizeof(Item));
  std::vector<List> lists;
  for (const Tensor& theirs :
       Reducer::of(group).set_up(Tensor::from_bytes({size}, DType::u8, mine.data(), size), tag)) {
    const Buffer bytes = theirs.buffer();
    List& list = lists.emplace_back(bytes.size / sizeof(Item), Item());
    std::copy_n(bytes.data.get(), bytes.size, reinterpret_cast<std::byte*>(list.data()));
  }
  return lists;
}

/// A hash by which ranks tell whether they hold the same thing.
[[nodiscard]] inline std::int64_t fingerprint(std::string_view bytes) {
  return static_cast<std::int64_t>(std::hash<std::string_view>()(bytes));
}

[[nodiscard]] inline std::int64_t fingerprint(const Tensor& x) {
  const Buffer bytes = x.buffer();
  return fingerprint(std::string_view(reinterpret_cast<const char*>(bytes.data.get()), bytes.size));
}

}  // namespace goldshard
