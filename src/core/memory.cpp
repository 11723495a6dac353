// Tensors are immutable, so every op allocates. Fresh memory from the system costs more in page
// faults than most ops do in arithmetic, so large blocks are kept and used again.

#include "core/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <new>

#include "core/indexing.hpp"

// A block that is used again would hide mistakes from the sanitizers.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define GOLDSHARD_SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define GOLDSHARD_SANITIZED
#endif
#endif

namespace goldshard {
namespace {

#if defined(GOLDSHARD_SANITIZED)
constexpr std::int64_t large = INT64_MAX;
#else
constexpr std::int64_t large = 64 << 10;
#endif

class BlockCache {
 public:
  void* take(std::int64_t size) {
    const std::lock_guard lock(mutex_);
    void* block = nullptr;
    if (const auto found = free_.find(size); found != free_.end()) {
      block = found->second;
      free_.erase(found);
      cached_ -= size;
    } else {
      shrink_to(std::max<std::int64_t>(peak_ - in_use_ - size, 0) + memory_cache_allowance);
      block = map(size);
    }
    in_use_ += size;
    peak_ = std::max(peak_, in_use_);
    return block;
  }

  void give_back(void* block, std::int64_t size) {
    const std::lock_guard lock(mutex_);
    free_.emplace_hint(free_.lower_bound(size), size,
                       block);  // The next to be taken is the warmest.
    in_use_ -= size;
    cached_ += size;
    shrink_to(4 * in_use_ +
              2 * memory_cache_allowance);  // So that a finished run leaves little behind.
  }

 private:
  static void* map(std::int64_t size) {
    void* block = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
#if defined(MADV_HUGEPAGE)
    madvise(block, size, MADV_HUGEPAGE);
#endif
    return block;
  }

  void shrink_to(std::int64_t limit) {
    while (cached_ > limit) {
      const auto largest = std::prev(free_.end());
      munmap(largest->second, largest->first);
      cached_ -= largest->first;
      free_.erase(largest);
    }
  }

  std::mutex mutex_;
  std::multimap<std::int64_t, void*> free_;  // By size.
  std::int64_t cached_ = 0;
  std::int64_t in_use_ = 0;
  std::int64_t peak_ = 0;
};

// Never destroyed, since static tensors may outlive it.
BlockCache& block_cache() {
  static auto* cache = new BlockCache;
  return *cache;
}

}  // namespace

std::shared_ptr<std::byte> allocate_bytes(std::int64_t count) {
  if (count < large) {
    // Aligning to a cache line by hand is much quicker than the aligned operator new.
    const std::size_t slack = count < 1024 ? 0 : 64;
    std::size_t space = static_cast<std::size_t>(count) + slack;
    void* owned = ::operator new(space);
    void* start = owned;
    if (slack > 0) std::align(slack, count, start, space);
    return {static_cast<std::byte*>(start), [owned](std::byte*) { ::operator delete(owned); }};
  }
  // Sizes that are within a sixteenth of each other share blocks.
  const auto step =
      static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(count)) / 16);
  const std::int64_t size = ceil_div(count, step) * step;
  return {static_cast<std::byte*>(block_cache().take(size)),
          [size](std::byte* block) { block_cache().give_back(block, size); }};
}

}  // namespace goldshard
