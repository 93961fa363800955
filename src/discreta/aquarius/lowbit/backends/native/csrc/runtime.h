// Threads and scratch memory. The threads are torch's own, so that no second pool spins beside it.
#pragma once

#include <atomic>
#include <new>
#include <vector>

#include "simd.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

// Every entry point takes the pool and one struct, and returns whether it had the memory it needed.
#define EXPORT extern "C" __attribute__((visibility("default")))

struct Pool {
  // `torch_parallel_for` of torch's stable C interface.
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
  Index threads;

  // Calls work(i) for each i below `count`. A thread takes the next when it is done, so a slow
  // core holds no other up. No result may depend on which thread computes it.
  template <class Work>
  bool run(Index count, Work work) const {
    std::atomic<Index> next{0};
    std::atomic<bool> succeeded{true};
    auto drain = [&] {
      try {
        for (Index i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) work(i);
      } catch (const std::bad_alloc&) {
        succeeded = false;
      }
    };
    auto call = [](int64_t, int64_t, void* f) { (*static_cast<decltype(drain)*>(f))(); };
    if (threads > 1 && count > 1) {
      return parallel_for(0, std::min(threads, count), 1, call, &drain) == 0 && succeeded;
    }
    drain();
    return succeeded;
  }
};

// A large output is fresh memory, which costs less to fault in by huge pages than by small ones.
inline void expect_writes([[maybe_unused]] float* out, [[maybe_unused]] Index count) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t begin = (uintptr_t(out) + kHuge - 1) & -kHuge,
                  end = uintptr_t(out + count) & -kHuge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Hands out pieces of memory that stay with this thread from call to call: faulting in fresh pages
// would cost more than small layers take. A thread has one Scratch at a time.
class Scratch {
 public:
  template <class T>
  T* take(Index count) {
    auto& pieces = all_pieces();
    if (pieces.size() <= taken_) pieces.emplace_back();
    std::vector<Line>& piece = pieces[taken_++];
    const size_t lines = ceil_div(count * sizeof(T), sizeof(Line));
#if defined(__SANITIZE_ADDRESS__)
    piece = std::vector<Line>(lines);  // so that an overrun cannot hide in an earlier, larger piece
#endif
    if (piece.size() < lines) piece = std::vector<Line>(lines);
    return reinterpret_cast<T*>(piece.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  static std::vector<std::vector<Line>>& all_pieces() {
    thread_local std::vector<std::vector<Line>> pieces;
    return pieces;
  }
  size_t taken_ = 0;
};
