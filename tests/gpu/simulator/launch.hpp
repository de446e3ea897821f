// Runs a kernel over its grid. Each thread has its own registers and goes on alone until it meets a
// barrier or an instruction for its warp, so a missing barrier gives a wrong result. Blocks take
// their threads in alternate orders, and shared memory begins each block as NaN.
#pragma once

#include "warp.hpp"

// Where these threads all stand. It is a fault if they have parted.
inline const Instruction& meeting(std::span<Thread> threads) {
  const Instruction& first = *threads[0].next;
  for (Thread& thread : threads)
    if (thread.next != &first && (first.operation != k_ret || thread.next->operation != k_ret))
      throw Fault{CUDA_ERROR_LAUNCH_TIMEOUT, "not all threads came to a barrier or a warp's instruction"};
  return first;
}

inline void run_warp(std::span<Thread> warp, bool backwards) {
  for (;;) {
    for (size_t n = 0; n < warp.size(); ++n) warp[backwards ? warp.size() - 1 - n : n].advance();
    const Instruction& i = meeting(warp);
    if (i.operation == k_bar || i.operation == k_ret) return;
    if (warp.size() < kWarp) refuse();
    (i.operation == k_shfl ? shuffle : i.operation == k_mma ? multiply : load_matrices)(i, warp);
    for (Thread& thread : warp) ++thread.next;
  }
}

inline void run_block(std::span<Thread> threads, bool backwards) {
  for (size_t warps = (threads.size() + kWarp - 1) / kWarp;;) {
    for (size_t n = 0; n < warps; ++n) {
      auto rest = threads.subspan(kWarp * (backwards ? warps - 1 - n : n));
      run_warp(rest.first(std::min<size_t>(kWarp, rest.size())), backwards);
    }
    if (meeting(threads).operation == k_ret) return;
    for (Thread& thread : threads) ++thread.next;
  }
}

inline void run_grid(Kernel& kernel, unsigned blocks, unsigned size, unsigned asked,
                     const std::vector<u64>& args) {
  Piece dynamic(asked);
  for (const std::string& name : kernel.externals) kernel.define(name, dynamic.address);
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
    dynamic.fill(Memory::kUnwritten);
    for (Thread& thread : threads) thread.slots[block_slot] = block, thread.restart();
    run_block(threads, block % 2);
  }
}
