// AMX, the matrix unit of Intel's servers: eight tile registers, here of 16 rows by 64 bytes each.
//
// The instructions are assembly because g++'s intrinsics do not tell it what memory they read, and
// it may then drop or delay the stores that they depend on.
#pragma once

#include <cstdint>

#if !defined(EMULATED_TILES)  // the tests have these in plain C++

inline void tile_configure(const void* config) {
  asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory");
}
inline void tile_release() { asm volatile("tilerelease"); }

template <int T>
inline void tile_zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(T));
}

// A stride is the bytes from one row to the next.
template <int T>
inline void tile_load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(T) : "memory");
}

// Loads what is used once, and should push nothing else out of the first-level cache.
template <int T>
inline void tile_stream(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(T) : "memory");
}

template <int T>
inline void tile_store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(T) : "memory");
}

// Adds to the 32-bit Sums[m][n], for each k, the dot product of the words Left[m][k] and
// Right[k][n]. A word is four signed bytes on the left, and four unsigned ones on the right.
template <int Sums, int Left, int Right>
inline void tile_dot_bytes() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

// Likewise, where a word is two bfloat16 numbers, and the sums are floats.
template <int Sums, int Left, int Right>
inline void tile_dot_bfloats() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

#endif

// Lets this thread use the tiles while it lives. torch's own kernels run on the same threads, and
// give the tiles other shapes, so each task must make one.
class Tiles {
 public:
  Tiles() {
    static constexpr Config kConfig;
    tile_configure(&kConfig);
  }
  ~Tiles() { tile_release(); }
  Tiles(const Tiles&) = delete;

 private:
  struct alignas(64) Config {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };
  static_assert(sizeof(Config) == 64);
};
