// Runs a kernel over its grid. Each thread has its own registers and goes on alone until it meets a
// shuffle or a barrier, so one that is missing gives a wrong result. Blocks take their threads in
// alternate orders, and shared memory begins each block as NaN.
#pragma once

#include <span>

#include "arithmetic.hpp"

constexpr size_t kWarp = 32;

class Thread {
  const Instruction* code_;

 public:
  std::vector<u64> slots;
  const Instruction* next = nullptr;

  explicit Thread(const Kernel& kernel) : code_(kernel.code.data()), slots(kernel.initial) {}

  void restart() { next = code_; }

  // Until `next` is a shuffle, a barrier or the end.
  void advance() {
    for (u64* s = slots.data();; ++next) {
      const Instruction& i = *next;
      const int* at = i.slots;
      if (i.guard >= 0 && (s[i.guard] & 1) == i.negated) continue;
      switch (i.operation) {
        case k_shfl: case k_bar: case k_ret: return;
        case k_trap: throw Fault{CUDA_ERROR_LAUNCH_FAILED, "a trap"};
        case k_bra: next = code_ + s[at[0]] - 1; break;
        case k_ld: case k_st: access(i); break;
        case k_mov: case k_cvta: move(i); break;
        case k_selp: s[at[0]] = s[at[s[at[3]] & 1 ? 1 : 2]]; break;
        case k_cvt: s[at[0]] = convert(i, s[at[1]]); break;
        default:
          u64 a = s[at[1]], b = s[at[2]], c = s[at[3]];
          s[at[0]] = i.type.kind == 'f'
                         ? on_reals(i, real(a, i.type), real(b, i.type), real(c, i.type))
                         : on_integers(i, a, b, c, s[at[4]]);
      }
    }
  }

 private:
  void access(const Instruction& i) {
    bool stores = i.operation == k_st;
    u64 width = i.type.bits / 8, count = i.count - 1, base = slots[i.slots[stores ? 0 : count]];
    if (i.has(k_param)) return void(slots[i.slots[0]] = integer(base >> 8 * i.offset, i.type));
    // LLVM may read three words as an aligned vector of four, which cannot fault.
    uint8_t* place = memory.at(base + i.offset, width * (stores ? count : 1), width * count);
    for (u64 n = 0; n < count; ++n, place += width) {
      u64& slot = slots[i.slots[n + stores]];
      if (stores) {
        std::memcpy(place, &slot, width);
      } else {
        std::memcpy(&slot, place, width);
        slot = integer(slot, i.type);
      }
    }
  }

  // It may also join the parts of a word, or take them apart.
  void move(const Instruction& i) {
    int parts = i.count - 1, bits = i.type.bits / parts;
    u64 whole = i.unpacks ? slots[i.slots[parts]] : 0;
    for (int n = 0; n < parts; ++n) {
      if (i.unpacks) slots[i.slots[n]] = whole >> n * bits;
      else whole |= low_bits(slots[i.slots[n + 1]], bits) << n * bits;
    }
    if (!i.unpacks) slots[i.slots[0]] = whole + i.offset;
  }
};

// Where these threads all stand. It is a fault if they have parted.
inline const Instruction& meeting(std::span<Thread> threads) {
  const Instruction& first = *threads[0].next;
  for (Thread& thread : threads)
    if (thread.next != &first && (first.operation != k_ret || thread.next->operation != k_ret))
      throw Fault{CUDA_ERROR_LAUNCH_TIMEOUT, "not all threads came to a barrier or a shuffle"};
  return first;
}

inline void run_warp(std::span<Thread> warp, bool backwards) {
  for (;;) {
    for (size_t n = 0; n < warp.size(); ++n) warp[backwards ? warp.size() - 1 - n : n].advance();
    const Instruction& i = meeting(warp);
    if (i.operation != k_shfl) return;
    if (warp.size() < kWarp || !i.has(k_bfly)) refuse();
    u64 given[kWarp];
    for (size_t n = 0; n < kWarp; ++n) given[n] = warp[n].slots[i.slots[1]];
    for (size_t n = 0; n < kWarp; ++n) {
      warp[n].slots[i.slots[0]] = given[(n ^ warp[n].slots[i.slots[2]]) % kWarp];
      ++warp[n].next;
    }
  }
}

inline void run_block(std::span<Thread> threads, bool backwards) {
  for (size_t warps = (threads.size() + kWarp - 1) / kWarp;;) {
    for (size_t n = 0; n < warps; ++n) {
      auto rest = threads.subspan(kWarp * (backwards ? warps - 1 - n : n));
      run_warp(rest.first(std::min(kWarp, rest.size())), backwards);
    }
    if (meeting(threads).operation == k_ret) return;
    for (Thread& thread : threads) ++thread.next;
  }
}

inline void run_grid(Kernel& kernel, unsigned blocks, unsigned size, const std::vector<u64>& args) {
  int thread_slot = kernel.slot("%tid.x"), block_slot = kernel.slot("%ctaid.x");
  for (size_t n = 0; n < args.size(); ++n) kernel.initial[kernel.params[n]] = args[n];
  std::vector<Thread> threads(size, Thread(kernel));
  std::vector<std::unique_ptr<Piece>> locals;
  for (unsigned n = 0; n < size; ++n) {
    threads[n].slots[thread_slot] = n;
    for (auto [slot, bytes] : kernel.locals)
      threads[n].slots[slot] = locals.emplace_back(std::make_unique<Piece>(bytes))->address;
  }
  for (unsigned block = 0; block < blocks; ++block) {
    for (auto& piece : kernel.shared) piece->fill(Memory::kUnwritten);
    for (Thread& thread : threads) thread.slots[block_slot] = block, thread.restart();
    run_block(threads, block % 2);
  }
}
