// Detects conflicting accesses by one block with no __syncthreads or __syncwarp between them.
// It tracks happens-before, not values, so it finds a race regardless of which thread ran first.
#pragma once
#include <algorithm>
#include <cstring>

#include "fibers.h"

namespace emu {

enum Access { READ, WRITE, ATOMIC };
static const char* const ACCESS_NAMES[] = {"read", "write", "atomic update"};

constexpr size_t SHARED_SPACE = 256 << 10;  // a block's shared memory, with the gaps in it
constexpr unsigned SEVERAL_WARPS = 255;

// The threads that have made one type of access to an address since their last barrier.
struct AccessSet {
    Bits time;
    unsigned warp, lanes;
};

struct History { AccessSet by[3]; };

// A word has one history until the first sub-word access, then one per byte.
static History word_history[SHARED_SPACE / 4], byte_history[SHARED_SPACE];
static bool word_is_split[SHARED_SPACE / 4];

static Bits now = 1, block_synced;
static Bits warp_synced[32], partial_warp_synced[32], synced_with_lane[MAX_THREADS][32];

static void record_block_sync() { block_synced = ++now; }
static void record_warp_sync(unsigned warp) { warp_synced[warp] = ++now; }

static void record_lane_sync(unsigned warp, unsigned mask) {
    partial_warp_synced[warp] = ++now;
    Bits(*clocks)[32] = synced_with_lane + warp * 32;
    for (unsigned other = 0; other < 32; ++other) {
        Bits latest = mask >> other & 1 ? now : 0;
        for (unsigned remaining = mask; remaining; remaining &= remaining - 1)
            latest = std::max(latest, clocks[__builtin_ctz(remaining)][other]);
        for (unsigned remaining = mask; remaining; remaining &= remaining - 1)
            clocks[__builtin_ctz(remaining)][other] = latest;
    }
}

__attribute__((noinline)) static unsigned find_lanes_synced_since(Bits time) {
    unsigned lanes = 0;
    for (unsigned lane = 0; lane < 32; ++lane)
        lanes |= unsigned(time < synced_with_lane[thread][lane]) << lane;
    return lanes;
}

// Returns the lanes of `accesses` that no barrier orders before this thread's current access.
__attribute__((always_inline))
static inline unsigned find_unordered_lanes(const AccessSet& accesses) {
    const unsigned warp = thread / 32;
    if (accesses.time < block_synced) return 0;
    if (accesses.warp != warp) return accesses.lanes;
    if (accesses.time < warp_synced[warp]) return 0;
    unsigned lanes = accesses.lanes & ~(1u << thread % 32);
    if (accesses.time < partial_warp_synced[warp])
        lanes &= ~find_lanes_synced_since(accesses.time);
    return lanes;
}

[[noreturn]] __attribute__((cold))
static void fail_race(Access access, Access previous, AccessSet accesses, const char* address,
                      const void* instruction) {
    const bool is_global = uintptr_t(address) - launch.memory < launch.memory_bytes;
    char other_thread[32] = "other warps";
    if (accesses.warp != SEVERAL_WARPS)
        snprintf(other_thread, sizeof other_thread, "thread %u",
                 accesses.warp * 32 + __builtin_ctz(find_unordered_lanes(accesses)));
    fail(instruction, "race in %s memory: no %s between this %s and the %s by %s",
         is_global ? "global" : "shared",
         accesses.warp == thread / 32 ? "__syncwarp" : "__syncthreads", ACCESS_NAMES[access],
         ACCESS_NAMES[previous], other_thread);
}

// Threads may store the same value. The hook runs before the store, so the comparison is deferred.
static struct {
    const char* address;
    size_t size;
    char before[256];
    AccessSet writers;
    const void* instruction;
} block_overwrite;

static inline void check_block_overwrite() {
    if (!block_overwrite.address) return;
    const char* address = std::exchange(block_overwrite.address, nullptr);
    if (memcmp(address, block_overwrite.before, block_overwrite.size))
        fail_race(WRITE, WRITE, block_overwrite.writers, address, block_overwrite.instruction);
}

template <Access access>
__attribute__((always_inline))
static inline void record_access(History& history, const char* address, size_t size,
                         const void* instruction) {
    if (access != READ && find_unordered_lanes(history.by[READ]))
        fail_race(access, READ, history.by[READ], address, instruction);
    if (access != ATOMIC && find_unordered_lanes(history.by[ATOMIC]))
        fail_race(access, ATOMIC, history.by[ATOMIC], address, instruction);
    if (find_unordered_lanes(history.by[WRITE])) {
        if (access != WRITE || size > sizeof block_overwrite.before)
            fail_race(access, WRITE, history.by[WRITE], address, instruction);
        block_overwrite.address = address;
        block_overwrite.size = size;
        block_overwrite.writers = history.by[WRITE];
        block_overwrite.instruction = instruction;
        memcpy(block_overwrite.before, address, size);
    }
    AccessSet& accesses = history.by[access];
    const unsigned others = find_unordered_lanes(accesses), warp = thread / 32;
    accesses = {now, others && accesses.warp != warp ? SEVERAL_WARPS : warp,
                others | 1u << thread % 32};
}

template <Access access>
__attribute__((always_inline))
static inline void check_races(size_t offset, const char* address, size_t size,
                               const void* instruction) {
    if (access != READ) check_block_overwrite();
    for (size_t position = offset, end = offset + size; position < end;) {
        const size_t word = position / 4;
        if (!word_is_split[word]) {
            if (position % 4 == 0 && position + 4 <= end) {
                record_access<access>(word_history[word], address, size, instruction);
                position += 4;
                continue;
            }
            std::fill_n(byte_history + word * 4, 4, word_history[word]);
            word_is_split[word] = true;
        }
        record_access<access>(byte_history[position++], address, size, instruction);
    }
}

}  // namespace emu
