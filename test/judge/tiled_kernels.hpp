#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include <goldshard/kernels/suite.hpp>

// Kernels in f32 that work tile by tile, as a GPU's do. Each bound, stride, stored value, constant
// and guard goes through a `Mutator`, which can spoil one of them.
namespace goldshard::test {

struct Mutation {
  /// The very pointer that the kernel names the place by.
  const char* site = nullptr;
  int variant = 0;
  std::string change = {};
};

class Mutator {
 public:
  explicit Mutator(Mutation mutation = {}) : mutation_(std::move(mutation)) {}

  std::int64_t count(const char* site, std::int64_t n);
  std::int64_t stride(const char* site, std::int64_t n);
  float kept(const char* site, float x);
  float constant(const char* site, float c);
  bool guard(const char* site);

  /// Without a mutation, it lists those of the sites that it has met.
  std::vector<Mutation> possible;

 private:
  int variant(const char* site, std::initializer_list<const char*> changes);

  Mutation mutation_;
  std::vector<const char*> met_;
};

/// Memory with some room around it. Going further stands for a crash.
template <class T>
struct Memory {
  static constexpr std::int64_t room = 4096;
  T* data;
  std::int64_t size;

  T& operator[](std::int64_t i) const {
    if (i < -room || i >= size + room) throw std::out_of_range("far out of bounds");
    return data[i];
  }
};

/// A case's memory: the suite's own, or else copies amid zeros, as a plain test would have.
struct Arguments {
  const KernelCall& call;
  bool is_plain = false;
  std::map<std::string, std::vector<float>> copies = {};
  std::set<std::string> results = {};

  Memory<float> in(const std::string& name);
  Memory<float> out(const std::string& name);
  [[nodiscard]] Memory<const std::int64_t> ids(const std::string& name) const;
};

struct TiledKernel {
  std::string op;
  void (*run)(Arguments&, Mutator&);
  /// The sizes that a plain test would have: round ones, and ragged ones.
  std::vector<std::string> plain_sizes;
};

[[nodiscard]] const std::vector<TiledKernel>& tiled_kernels();

}  // namespace goldshard::test
