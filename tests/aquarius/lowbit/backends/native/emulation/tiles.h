// AMX's instructions in plain C++, after the pseudocode in Intel's manual. Where a CPU would fault,
// these abort.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define EMULATED_TILES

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

// `dot` gives the product of two words, as a Sum.
template <class Sum, int Sums, int Left, int Right, class Dot>
void emulated_tile_dot(Dot dot) {
  static_assert(Sums != Left && Sums != Right && Left != Right);
  EmulatedTile& sums = configured_tile<Sums>();
  const EmulatedTile &left = configured_tile<Left>(), &right = configured_tile<Right>();
  fault_unless(sums.rows == left.rows && sums.row_bytes == right.row_bytes &&
                   left.row_bytes == 4 * right.rows,
               "the tiles' shapes do not match");
  for (int m = 0; m < sums.rows; ++m) {
    Sum row[16];
    std::memcpy(row, sums.data[m], sizeof row);
    for (int k = 0; k < right.rows; ++k) {
      for (int n = 0; n < 16; ++n) row[n] += dot(left.data[m] + 4 * k, right.data[k] + 4 * n);
    }
    std::memcpy(sums.data[m], row, sizeof row);
  }
}

template <int Sums, int Left, int Right>
void tile_dot_bytes() {
  emulated_tile_dot<uint32_t, Sums, Left, Right>([](const uint8_t* a, const uint8_t* b) {
    return int8_t(a[0]) * b[0] + int8_t(a[1]) * b[1] + int8_t(a[2]) * b[2] + int8_t(a[3]) * b[3];
  });
}

template <int Sums, int Left, int Right>
void tile_dot_bfloats() {
  emulated_tile_dot<float, Sums, Left, Right>([](const uint8_t* a, const uint8_t* b) {
    auto widened = [](const uint8_t* half) {
      const uint32_t bits = uint32_t(half[0]) << 16 | uint32_t(half[1]) << 24;
      float value;
      std::memcpy(&value, &bits, sizeof value);
      return value;
    };
    return widened(a) * widened(b) + widened(a + 2) * widened(b + 2);
  });
}
