#include "train/digest.hpp"

#include <atomic>
#include <cstring>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/philox.hpp"
#include "core/text.hpp"
#include "core/vectorized.hpp"

namespace goldshard {
namespace {

// SplitMix64's finalizer. It is a bijection, so a change to one element always changes the total.
std::uint64_t mix(std::uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

template <class Bits>
std::uint64_t hash_run(std::uint64_t key, const std::byte* data, const Run& run) {
  constexpr std::uint64_t step = 0x9e3779b97f4a7c15;
  std::uint64_t total = 0;
  vectorized([&] {
    std::uint64_t sum = 0;
    std::uint64_t place = key + static_cast<std::uint64_t>(run.global) * step;
    for (std::int64_t i = 0; i < run.size; ++i, place += step) {
      Bits bits = 0;
      std::memcpy(&bits, data + (run.local + i) * sizeof(Bits), sizeof(Bits));
      sum += mix(place ^ bits);
    }
    total = sum;
  });
  return total;
}

}  // namespace

void Digest::add(std::string_view name, const Tensor& value, const Slice& slice) {
  const std::uint64_t key = hash_name(text(name, " ", value.dtype(), slice.global_shape()));
  const std::int64_t size = size_of(value.dtype());
  const auto hash = size == 1   ? hash_run<std::uint8_t>
                    : size == 2 ? hash_run<std::uint16_t>
                    : size == 4 ? hash_run<std::uint32_t>
                                : hash_run<std::uint64_t>;
  const Buffer bytes = value.buffer();
  std::atomic<std::uint64_t> total = 0;
  for_each_run(slice, [&](const Run& run) {
    parallel_for(run.size, elementwise_grain, [&](Range part) {
      total += hash(key, bytes.data.get(),
                    {run.local + part.begin, run.global + part.begin, part.size()});
    });
  });
  total_ += total;
}

std::string Digest::hex() const {
  std::string digits;
  for (int shift = 60; shift >= 0; shift -= 4) digits += "0123456789abcdef"[total_ >> shift & 15];
  return digits;
}

std::string digest_of(const std::string& name, const Tensor& whole) {
  Digest digest;
  digest.add(name, whole);
  return digest.hex();
}

std::string digest_of(const std::string& name, const std::string& bytes) {
  const std::int64_t size = std::ssize(bytes);
  return digest_of(name, Tensor::from_bytes({size}, DType::u8, bytes.data(), size));
}

}  // namespace goldshard
