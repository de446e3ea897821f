// The simulated device's memory. Its addresses are none that the host can use: touching one is a
// segmentation fault. Every access is checked for its bounds and its alignment.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <vector>

using u64 = uint64_t;
using i64 = int64_t;

struct Fault {
  CUresult status;
  std::string cause;
};

class Memory {
  static constexpr u64 kBase = u64{1} << 55;
  static constexpr int kOffsetBits = 34;
  static constexpr u64 kSlack = 32;  // for the rest of a vector that begins inside
  std::vector<std::vector<uint8_t>> pieces_;  // a number is never used twice

 public:
  static constexpr u64 kLargest = u64{1} << (kOffsetBits - 1);
  static constexpr uint8_t kUnwritten = 0xFF;  // as floats, NaN

  u64 allocate(u64 size) {
    pieces_.emplace_back(size + kSlack, kUnwritten);
    return kBase + ((pieces_.size() - 1) << kOffsetBits);
  }

  void release(u64 address) {
    at(address, 0);
    std::vector<uint8_t>().swap(pieces_[(address - kBase) >> kOffsetBits]);
  }

  uint8_t* at(u64 address, u64 size, u64 alignment = 1) {
    u64 number = (address - kBase) >> kOffsetBits, offset = address % (u64{1} << kOffsetBits);
    if (number >= pieces_.size() || offset + size + kSlack > pieces_[number].size())
      throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "an access outside the device's memory"};
    if (address & (alignment - 1)) throw Fault{CUDA_ERROR_MISALIGNED_ADDRESS, "a misaligned access"};
    return pieces_[number].data() + offset;
  }
};

inline Memory& memory = *new Memory;  // it outlives every module, at exit too
inline auto& tallies = *new std::map<std::string, u64>;

// Memory for as long as this lives.
struct Piece {
  const u64 size, address;
  explicit Piece(u64 size) : size(size), address(memory.allocate(size)) {}
  Piece(const Piece&) = delete;
  ~Piece() { memory.release(address); }
  void fill(uint8_t byte) { std::memset(memory.at(address, size), byte, size); }
};
