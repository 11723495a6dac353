#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

// Measures the memory of one rank's tensors and sums. A block counts for each rank that made or
// received it.

namespace goldshard {

/// When a block was made: outside the two passes, as weights and moments are; in forward; or in
/// backward.
enum class MemoryUse { state, activations, gradients };

class MemoryMeter {
 public:
  /// Bytes for each use.
  using Counts = std::array<std::int64_t, 3>;

  void add(MemoryUse use, std::int64_t bytes);
  /// The most that was held at once, and what that went to.
  [[nodiscard]] std::int64_t peak() const { return peak_; }
  [[nodiscard]] Counts at_peak() const;

 private:
  mutable std::mutex mutex_;
  Counts now_ = {};
  Counts at_peak_ = {};
  std::atomic<std::int64_t> peak_ = 0;
};

/// While it lives, what this thread and its helpers allocate counts on a meter.
class Metered {
 public:
  explicit Metered(std::shared_ptr<MemoryMeter> meter, MemoryUse use = MemoryUse::state);
  /// On this thread's meter, if it has one.
  explicit Metered(MemoryUse use);
  /// As another thread's do, which may be null.
  explicit Metered(const Metered* other);
  ~Metered();
  Metered(const Metered&) = delete;
  Metered& operator=(const Metered&) = delete;

  [[nodiscard]] static const Metered* current();
  /// `block`, which counts until its last copy is gone.
  [[nodiscard]] static std::shared_ptr<std::byte> counted(std::shared_ptr<std::byte> block,
                                                          std::int64_t bytes);
  /// A copy that keeps the memory, but not its count.
  [[nodiscard]] static std::shared_ptr<const std::byte> uncounted(
      const std::shared_ptr<const std::byte>& block);

 private:
  std::shared_ptr<MemoryMeter> meter_;
  MemoryUse use_;
  const Metered* outer_;
};

}  // namespace goldshard
