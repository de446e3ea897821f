// What each PTX instruction computes. A slot's upper bits mean nothing: readers narrow it.
#pragma once

#include <bit>
#include <cmath>

#include "ptx.hpp"

using i128 = __int128;

[[noreturn]] inline void refuse() {
  throw Fault{CUDA_ERROR_ILLEGAL_INSTRUCTION, "an instruction that is not simulated"};
}

inline u64 low_bits(u64 x, int count) { return count < 64 ? x & ((u64{1} << count) - 1) : x; }

inline i128 integer(u64 x, Type type) {
  if (type.kind != 's') return low_bits(x, type.bits);
  return i64(x << (64 - type.bits)) >> (64 - type.bits);
}

inline bool is_real(Type type) { return type.kind == 'f' || type.kind == 'g' || type.kind == 't'; }

inline double real(u64 x, Type type) {
  if (type.kind == 'g') return std::bit_cast<float>(uint32_t(x << 16));
  if (type.kind == 't') return std::bit_cast<float>(uint32_t(x) & 0xFFFFE000);
  if (type.bits == 16) return std::bit_cast<_Float16>(uint16_t(x));
  return type.bits == 32 ? std::bit_cast<float>(uint32_t(x)) : std::bit_cast<double>(x);
}

template <class Number>
u64 rounded(Number x, Type type) {
  if (type.kind != 'f') refuse();
  if (type.bits == 16) return std::bit_cast<uint16_t>(_Float16(double(x)));
  return type.bits == 32 ? std::bit_cast<uint32_t>(float(x)) : std::bit_cast<u64>(double(x));
}

template <class Number>
bool compare(const Instruction& i, Number a, Number b) {
  if (a != a || b != b) {
    for (Modifier unordered : {k_equ, k_neu, k_ltu, k_leu, k_gtu, k_geu, k_nan})
      if (i.has(unordered)) return true;
    return false;
  }
  if (i.has(k_eq) || i.has(k_equ)) return a == b;
  if (i.has(k_ne) || i.has(k_neu)) return a != b;
  if (i.has(k_lt) || i.has(k_ltu)) return a < b;
  if (i.has(k_le) || i.has(k_leu)) return a <= b;
  if (i.has(k_gt) || i.has(k_gtu)) return a > b;
  if (i.has(k_ge) || i.has(k_geu)) return a >= b;
  if (i.has(k_num) || i.has(k_nan)) return i.has(k_num);
  refuse();
}

inline u64 convert(const Instruction& i, u64 x) {
  if (!is_real(i.source)) {
    i128 value = integer(x, i.source);
    return is_real(i.type) ? rounded(value, i.type) : u64(integer(u64(value), i.type));
  }
  double value = real(x, i.source);
  if (i.has(k_rni)) value = std::nearbyint(value);
  if (i.has(k_rzi)) value = std::trunc(value);
  if (i.has(k_rmi)) value = std::floor(value);
  if (i.has(k_rpi)) value = std::ceil(value);
  if (is_real(i.type)) return rounded(value, i.type);
  i128 end = i128{1} << (i.type.bits - (i.type.kind == 's')), least = i.type.kind == 's' ? -end : 0;
  return value != value ? 0 : value >= double(end) ? end - 1 : value <= double(least) ? least : i128(value);
}

inline u64 fused(uint32_t a, uint32_t b, uint32_t c) {
  using std::bit_cast;
  return bit_cast<uint32_t>(std::fmaf(bit_cast<float>(a), bit_cast<float>(b), bit_cast<float>(c)));
}

// Rounding a double to a float is exact enough for all of these but `fma`, which has `fused`.
inline u64 on_reals(const Instruction& i, double a, double b, double c) {
  auto result = [&](double x) { return rounded(x, i.type); };
  switch (i.operation) {
    case k_fma: return result(std::fma(a, b, c));
    case k_add: return result(a + b);
    case k_sub: return result(a - b);
    case k_mul: return result(a * b);
    case k_div: return result(a / b);
    case k_rcp: return result(1 / a);
    case k_sqrt: return result(std::sqrt(a));
    case k_ex2: return result(i.has(k_ftz) && a < -126 ? 0 : std::exp2(a));
    case k_neg: return result(-a);
    case k_abs: return result(std::fabs(a));
    case k_copysign: return result(std::copysign(b, a));
    case k_min:
    case k_max:
      if (i.has(k_NaN) && std::isunordered(a, b)) return result(NAN);
      return result(i.operation == k_min ? std::fmin(a, b) : std::fmax(a, b));
    case k_setp: return compare(i, a, b);
    default: refuse();
  }
}

inline u64 permuted(u64 bytes, u64 picks) {
  u64 result = 0;
  for (int n = 0; n < 4; ++n, picks >>= 4) {
    u64 byte = bytes >> 8 * (picks & 7) & 0xFF;
    result |= (picks & 8 ? (byte >> 7) * 0xFF : byte) << 8 * n;
  }
  return result;
}

inline u64 on_integers(const Instruction& i, u64 x, u64 y, u64 z, u64 w) {
  i128 a = integer(x, i.type), b = integer(y, i.type);
  u64 places = std::min<u64>(uint32_t(y), i.type.bits), pair = y << 32 | uint32_t(x);
  auto product = [&] { return u64((unsigned __int128)a * b >> (i.has(k_hi) ? i.type.bits : 0)); };
  switch (i.operation) {
    case k_add: return x + y;
    case k_sub: return x - y;
    case k_mul: return product();
    case k_mad: return product() + z;
    case k_div: return b ? a / b : -1;
    case k_rem: return b ? a % b : -1;
    case k_neg: return -x;
    case k_abs: return a < 0 ? -a : a;
    case k_min: return std::min(a, b);
    case k_max: return std::max(a, b);
    case k_and: return x & y;
    case k_or: return x | y;
    case k_xor: return x ^ y;
    case k_not: return ~x;
    case k_shl: return places < 64 ? x << places : 0;
    case k_shr: return a >> places;
    case k_shf: return i.has(k_l) ? pair << (z & 31) >> 32 : pair >> (z & 31);
    case k_prmt: return permuted(pair, z);
    case k_bfe: return integer(u64(a >> (y & 0xFF)), {i.type.kind, int(z & 0xFF)});
    case k_bfi: {
      u64 field = low_bits(~u64{0}, w & 0xFF) << (z & 0xFF);
      return (y & ~field) | (x << (z & 0xFF) & field);
    }
    case k_setp: return compare(i, a, b);
    default: refuse();
  }
}
