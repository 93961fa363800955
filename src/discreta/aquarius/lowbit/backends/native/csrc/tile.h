// A tile of sums that stay in registers. isa.h explains its shape.
#pragma once

#include "simd.h"

constexpr Index kColumns = kLanes * kVectors;
constexpr Index kStepBytes = 4 * kColumns;

inline Floats multiply_add(Floats sums, Floats a, Floats b) { return sums + a * b; }

template <class Vector, int Rows = kRows, int Vectors = kVectors>
struct Tile {
  Vector sums[Rows][Vectors] = {};

  // Takes `steps` steps. In each, `columns` gives one 32-bit word for each column, each row gives
  // one word, and `dot` adds the product of every such pair to its sum. A caller that knows
  // `steps` to be a multiple of four says so, and gets a tighter loop.
  template <Vector dot(Vector, Vector, Vector), bool InFours = false>
  __attribute__((always_inline)) void multiply(const void* columns, const void* rows,
                                               Index row_bytes, Index steps,
                                               Index step_bytes = kStepBytes) {
    auto column = static_cast<const char*>(columns), row = static_cast<const char*>(rows);
    if (InFours && steps < 4) __builtin_unreachable();
    for (const char* end = row + steps / 4 * 16; row != end; column += 4 * step_bytes, row += 16) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) step<dot>(column + i * step_bytes, row + i * 4, row_bytes);
    }
    for (steps %= 4; !InFours && steps > 0; --steps, column += step_bytes, row += 4)
      step<dot>(column, row, row_bytes);
  }

  // Calls visit(row, first column, sums) for each vector.
  template <class Visit>
  __attribute__((always_inline)) void each(Visit visit) const {
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) visit(r, v * kLanes, sums[r][v]);
    }
  }

 private:
  template <Vector dot(Vector, Vector, Vector)>
  __attribute__((always_inline)) void step(const char* column, const char* row, Index row_bytes) {
    using Word = std::decay_t<decltype(sums[0][0][0])>;
    Vector operands[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) operands[v] = load<Vector>(column + v * sizeof(Vector));
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      const Vector word = load<Word>(row + r * row_bytes) - Vector{};
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = dot(sums[r][v], operands[v], word);
    }
  }
};

// Covers an even `count` of rows with tiles: calls visit(first row, an empty tile) for each.
template <class Vector, int Vectors = kVectors, int Rows = kRows, class Visit>
inline void for_tiles(Index count, Visit visit) {
  Index first = 0;
  for (; first + Rows <= count; first += Rows) visit(first, Tile<Vector, Rows, Vectors>{});
  for (; Rows > 4 && first + 4 <= count; first += 4) visit(first, Tile<Vector, 4, Vectors>{});
  for (; first < count; first += 2) visit(first, Tile<Vector, 2, Vectors>{});
}
