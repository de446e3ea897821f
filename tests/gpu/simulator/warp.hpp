// The instructions that a warp's threads run together. Fragments are laid out as the PTX manual's
// sections on `mma.m16n8k8`, `mma.m16n8k16`, `mma.m16n8k32` and `ldmatrix` say.
#pragma once

#include <span>

#include "thread.hpp"

constexpr int kWarp = 32;
using Warp = std::span<Thread>;

inline void shuffle(const Instruction& i, Warp warp) {
  if (!i.has(k_bfly)) refuse();
  u64 given[kWarp];
  for (int n = 0; n < kWarp; ++n) given[n] = warp[n].slots[i.slots[1]];
  for (int n = 0; n < kWarp; ++n)
    warp[n].slots[i.slots[0]] = given[(n ^ warp[n].slots[i.slots[2]]) % kWarp];
}

// Threads 8m to 8m + 7 name the rows of matrix m. Each four threads get one row, or one column.
inline void load_matrices(const Instruction& i, Warp warp) {
  if (!i.has(k_x4) || !i.has(k_m8n8) || i.type.bits != 16) refuse();
  for (int m = 0; m < 4; ++m) {
    uint16_t rows[8][8];
    unsigned banks = 0;
    for (int r = 0; r < 8; ++r) {
      u64 address = warp[8 * m + r].slots[i.slots[4]] + i.offset;
      std::memcpy(rows[r], memory.at(address, 16, 16), 16);
      banks |= 1 << address / 16 % 8;
    }
    tallies["bank conflicts"] += 8 - std::popcount(banks);
    for (int lane = 0; lane < kWarp; ++lane) {
      int line = lane / 4, at = lane % 4 * 2;
      auto element = [&](int n) -> u64 { return i.has(k_trans) ? rows[n][line] : rows[line][n]; };
      warp[lane].slots[i.slots[m]] = element(at) | element(at + 1) << 16;
    }
  }
}

struct Place { int row, column; };

// Where element n of a thread's fragment of A lies, with g = lane / 4 and t = lane % 4.
inline Place in_a(int depth, int g, int t, int n) {
  switch (depth) {
    case 8: return {n == 0 || n == 2 ? g : g + 8, n < 2 ? t : t + 4};
    case 16: return {n < 2 || (4 <= n && n < 6) ? g : g + 8, 2 * t + (n & 1) + (n < 4 ? 0 : 8)};
    default: return {n < 4 || (8 <= n && n < 12) ? g : g + 8, 4 * t + (n & 3) + (n < 8 ? 0 : 16)};
  }
}

inline Place in_b(int depth, int g, int t, int n) {
  switch (depth) {
    case 8: return {n == 0 ? t : t + 4, g};
    case 16: return {2 * t + (n & 1) + (n < 2 ? 0 : 8), g};
    default: return {4 * t + (n & 3) + (n < 4 ? 0 : 16), g};
  }
}

// The manual leaves the rounding of sums open. Hardware is known to truncate, which is the worst.
inline u64 truncated(double sum) {
  float near = sum;
  bool overshoots = std::isfinite(near) && std::fabs(near) > std::fabs(sum);
  return std::bit_cast<uint32_t>(near) - overshoots;
}

inline void multiply(const Instruction& i, Warp warp) {
  int depth = i.has(k_m16n8k8) ? 8 : i.has(k_m16n8k16) ? 16 : 32, each = depth / 8;
  if (!i.has(k_row) || !i.has(k_col) || i.count != 14 || i.source.bits * each != 32) refuse();
  ++tallies["multiplied fragments"];
  double a[16][32], b[32][8];
  for (int lane = 0; lane < kWarp; ++lane) {
    auto element = [&](int first, Type type, int n) {
      u64 bits = warp[lane].slots[i.slots[first + n / each]] >> n % each * type.bits;
      return is_real(type) ? real(bits, type) : double(integer(bits, type));
    };
    for (int n = 0; n < 4 * each; ++n) {
      auto [row, column] = in_a(depth, lane / 4, lane % 4, n);
      a[row][column] = element(4, i.source, n);
    }
    for (int n = 0; n < 2 * each; ++n) {
      auto [row, column] = in_b(depth, lane / 4, lane % 4, n);
      b[row][column] = element(8, i.second, n);
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    u64 *slots = warp[lane].slots.data(), results[4];
    for (int n = 0; n < 4; ++n) {
      int row = lane / 4 + (n < 2 ? 0 : 8), column = lane % 4 * 2 + (n & 1);
      double sum = 0;
      for (int k = 0; k < depth; ++k) sum += a[row][k] * b[k][column];
      u64 addend = slots[i.slots[10 + n]];
      results[n] = is_real(i.type) ? truncated(sum + real(addend, i.type)) : i64(sum) + addend;
    }
    for (int n = 0; n < 4; ++n) slots[i.slots[n]] = results[n];
  }
}
