// The interface between compiled kernels and the emulator's runtime.
#pragma once

namespace emu {

using Bits = unsigned long long;

enum Collective {
    SYNC_WARP, SHUFFLE, SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_XOR, BALLOT, ANY, ALL, MATCH_ANY
};

struct Index { unsigned x, y, z; };

// The address of one __shared__ declaration during one launch.
struct SharedSlot { Bits launch; void* address; };

struct Kernel {
    void (*run_thread)();
    const char* image_begin;  // the kernel's library, which contains its constant arrays
    const char* image_end;
    unsigned max_threads;
};

}  // namespace emu

extern "C" {
// Constant for the lifetime of a thread, so the compiler may reuse their results.
__attribute__((const)) unsigned emu_thread();
__attribute__((const)) unsigned emu_block();
__attribute__((const)) unsigned emu_threads();
__attribute__((const)) unsigned emu_blocks();

void emu_expect_arguments(unsigned count);
void emu_read_argument(unsigned position, void* value, unsigned long size);
void* emu_static_shared(emu::SharedSlot* slot, unsigned long size, unsigned long alignment);
int emu_barrier(bool vote, int line);  // returns how many threads voted true
emu::Bits emu_collective(emu::Collective operation, unsigned mask, emu::Bits value,
                         unsigned operand, int width, int line);
emu::Bits emu_begin_atomic(void* address, unsigned size, bool needs_old_value);
void emu_end_atomic(void* address, unsigned size, emu::Bits value);
}
