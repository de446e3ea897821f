// One thread's registers, and the instructions that it runs alone.
#pragma once

#include <deque>
#include <utility>

#include "arithmetic.hpp"

class Thread {
  struct Copy { uint8_t* target; uint8_t bytes[16]; };
  const Instruction* code_;
  std::vector<Copy> started_;
  std::deque<std::vector<Copy>> committed_;

 public:
  std::vector<u64> slots;
  const Instruction* next = nullptr;

  explicit Thread(const Kernel& kernel) : code_(kernel.code.data()), slots(kernel.initial) {}

  void restart() { next = code_, started_.clear(), committed_.clear(); }

  // Until `next` needs other threads, or is the end.
  void advance() {
    for (u64* s = slots.data();; ++next) {
      const Instruction& i = *next;
      const int* at = i.slots;
      if (i.guard >= 0 && (s[i.guard] & 1) == i.negated) continue;
      switch (i.operation) {
        case k_shfl: case k_mma: case k_ldmatrix: case k_bar: case k_ret: return;
        case k_cp: copy(i); break;
        case k_trap: throw Fault{CUDA_ERROR_LAUNCH_FAILED, "a trap"};
        case k_bra: next = code_ + s[at[0]] - 1; break;
        case k_ld: case k_st: access(i); break;
        case k_mov: case k_cvta: move(i); break;
        case k_fma:
          s[at[0]] = i.type.bits == 32 ? fused(s[at[1]], s[at[2]], s[at[3]]) : computed(i, s);
          break;
        case k_selp: s[at[0]] = s[at[s[at[3]] & 1 ? 1 : 2]]; break;
        case k_cvt:
          if (!i.type.is_pair) s[at[0]] = convert(i, s[at[1]]);
          else s[at[0]] = convert(i, s[at[1]]) << 16 | convert(i, s[at[2]]);
          break;
        default: s[at[0]] = computed(i, s);
      }
    }
  }

 private:
  static u64 computed(const Instruction& i, const u64* s) {
    u64 a = s[i.slots[1]], b = s[i.slots[2]], c = s[i.slots[3]];
    if (i.type.is_pair) refuse();
    return is_real(i.type) ? on_reals(i, real(a, i.type), real(b, i.type), real(c, i.type))
                           : on_integers(i, a, b, c, s[i.slots[4]]);
  }

  template <class Word>
  void transfer(const Instruction& i, uint8_t* place, bool stores) {
    for (int n = 0; n < i.count - 1; ++n, place += sizeof(Word)) {
      u64& slot = slots[i.slots[n + stores]];
      Word word = slot;
      if (stores) std::memcpy(place, &word, sizeof word);
      else std::memcpy(&word, place, sizeof word), slot = integer(word, i.type);
    }
  }

  // The target is spoilt at once, and gets its bytes only when the thread has to wait for them.
  void copy(const Instruction& i) {
    if (i.has(k_commit_group)) return committed_.push_back(std::exchange(started_, {}));
    if (i.has(k_wait_group)) {
      for (; committed_.size() > slots[i.slots[0]]; committed_.pop_front())
        for (Copy& each : committed_.front()) std::memcpy(each.target, each.bytes, 16);
      return;
    }
    uint32_t size = i.count > 3 ? slots[i.slots[3]] : 16;
    u64 source = slots[i.slots[1]] + i.offset;
    if (slots[i.slots[2]] != 16 || size > 16) refuse();
    if (source % 16) throw Fault{CUDA_ERROR_MISALIGNED_ADDRESS, "a misaligned copy"};
    Copy each{memory.at(slots[i.slots[0]] + i.target_offset, 16, 16), {}};
    if (size) std::memcpy(each.bytes, memory.at(source, size), size);
    std::memset(each.target, Memory::kUnwritten, 16);
    started_.push_back(each);
  }

  void access(const Instruction& i) {
    bool stores = i.operation == k_st;
    u64 width = i.type.bits / 8, count = i.count - 1, base = slots[i.slots[stores ? 0 : count]];
    if (i.has(k_param)) return void(slots[i.slots[0]] = integer(base >> 8 * i.offset, i.type));
    // LLVM may read three words as an aligned vector of four, which cannot fault.
    uint8_t* place = memory.at(base + i.offset, width * (stores ? count : 1), width * count);
    switch (width) {  // a copy of a constant size is one instruction, and any other is a call
      case 1: return transfer<uint8_t>(i, place, stores);
      case 2: return transfer<uint16_t>(i, place, stores);
      case 4: return transfer<uint32_t>(i, place, stores);
      case 8: return transfer<u64>(i, place, stores);
      default: refuse();
    }
  }

  // It may also join the parts of a word, or take them apart.
  void move(const Instruction& i) {
    int parts = i.count - 1, bits = parts == 1 ? i.type.bits : i.type.bits / parts;
    u64 whole = i.unpacks ? slots[i.slots[parts]] : 0;
    for (int n = 0; n < parts; ++n) {
      if (i.unpacks) slots[i.slots[n]] = whole >> n * bits;
      else whole |= low_bits(slots[i.slots[n + 1]], bits) << n * bits;
    }
    if (!i.unpacks) slots[i.slots[0]] = whole + i.offset;
  }
};
