// AMX's instructions in plain C++, after the pseudocode in Intel's manual. Where a CPU would fault,
// these abort.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#define EMULATED_TILES

// Arithmetic on registers touches none of the kernel's memory, and is slow under the sanitizers.
#define ON_REGISTERS __attribute__((noinline, no_sanitize("address", "undefined")))

struct EmulatedTile {
  int rows, row_bytes;  // both 0 until it is configured
  uint8_t data[16][64];
};
inline thread_local EmulatedTile emulated_tiles[8];

inline void fault_unless(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "AMX would fault: %s\n", fault);
  std::abort();
}

template <int T>
EmulatedTile& configured_tile() {
  static_assert(0 <= T && T < 8);
  fault_unless(emulated_tiles[T].rows, "this thread has not configured the tile");
  return emulated_tiles[T];
}

inline void tile_release() { std::memset(emulated_tiles, 0, sizeof emulated_tiles); }

inline void tile_configure(const void* config) {
  const uint8_t* bytes = static_cast<const uint8_t*>(config);
  fault_unless(bytes[0] == 1, "the palette is not 1");
  for (int i = 1; i < 64; ++i) {
    const bool is_shape = (16 <= i && i < 32) || (48 <= i && i < 56);
    fault_unless(is_shape || !bytes[i], "a reserved byte is set");
  }
  for (int t = 0; t < 8; ++t) {
    const int rows = bytes[48 + t], row_bytes = bytes[16 + 2 * t] | bytes[17 + 2 * t] << 8;
    fault_unless(rows <= 16 && row_bytes <= 64 && !rows == !row_bytes, "no tile has this shape");
    emulated_tiles[t] = {rows, row_bytes, {}};
  }
}

template <int T>
void tile_zero() {
  std::memset(configured_tile<T>().data, 0, sizeof(EmulatedTile::data));
}

template <int T>
void tile_load(const void* from, int64_t stride) {
  EmulatedTile& tile = configured_tile<T>();
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(tile.data[row], static_cast<const char*>(from) + row * stride, tile.row_bytes);
}

template <int T>
void tile_stream(const void* from, int64_t stride) {
  tile_load<T>(from, stride);
}

template <int T>
void tile_store(void* to, int64_t stride) {
  const EmulatedTile& tile = configured_tile<T>();
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, tile.data[row], tile.row_bytes);
}

using TileWords = uint32_t __attribute__((vector_size(64)));
using TileFloats = float __attribute__((vector_size(64)));

// Integer sums take words of four bytes, and float sums words of two bfloat16 numbers.
template <class Sum, int Sums, int Left, int Right>
ON_REGISTERS void emulated_tile_dot() {
  static_assert(Sums != Left && Sums != Right && Left != Right);
  EmulatedTile& sums = configured_tile<Sums>();
  const EmulatedTile &left = configured_tile<Left>(), &right = configured_tile<Right>();
  fault_unless(sums.rows == left.rows && sums.row_bytes == right.row_bytes &&
                   left.row_bytes == 4 * right.rows,
               "the tiles' shapes do not match");
  for (int m = 0; m < sums.rows; ++m) {
    Sum row;
    std::memcpy(&row, sums.data[m], sizeof row);
    for (int k = 0; k < right.rows; ++k) {
      uint32_t word;
      TileWords b;
      std::memcpy(&word, left.data[m] + 4 * k, sizeof word);
      std::memcpy(&b, right.data[k], sizeof b);
      if constexpr (std::is_same_v<Sum, TileWords>) {
        for (int bit = 0; bit < 32; bit += 8)
          row += uint32_t(int8_t(word >> bit)) * (b >> bit & 255);
      } else {
        const TileWords a = TileWords{} + word;
        row += Sum(a << 16) * Sum(b << 16) + Sum(a & 0xFFFF0000) * Sum(b & 0xFFFF0000);
      }
    }
    std::memcpy(sums.data[m], &row, sizeof row);
  }
}

template <int Sums, int Left, int Right>
void tile_dot_bytes() {
  emulated_tile_dot<TileWords, Sums, Left, Right>();
}

template <int Sums, int Left, int Right>
void tile_dot_bfloats() {
  emulated_tile_dot<TileFloats, Sums, Left, Right>();
}
