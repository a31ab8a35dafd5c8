// Block barriers and warp collectives: the points where a fiber waits for others.
#pragma once
#include "races.h"

namespace emu {

// A collective that some, but not all, of its lanes have reached.
struct PendingCollective {
    unsigned mask, arrived;
    Collective operation;
    int line, width;
    const void* instruction;
};

struct Warp {
    unsigned lanes, alive, pending_count;
    PendingCollective collectives[32];
    Bits value[32], result[32];
    unsigned operand[32];
};

static Warp warps[MAX_THREADS / 32];
static unsigned warp_count, threads_alive;

static struct {
    unsigned arrived;
    int line, votes, outcome;
    const void* instruction;
} barrier;

static inline void wake_lanes(unsigned warp, unsigned mask) {
    const unsigned order = next_random_bits(), flip = order % 32, rotation = order / 32;
    for (unsigned i = 0; i < 32; ++i)
        if (const unsigned lane = ((i + rotation) ^ flip) % 32; mask >> lane & 1)
            wake(warp * 32 + lane);
}

static void wake_block() {
    unsigned order[MAX_THREADS / 32];
    for (unsigned i = 0; i < warp_count; ++i) {
        order[i] = i;
        std::swap(order[i], order[next_random_bits() % (i + 1)]);
    }
    for (unsigned i = 0; i < warp_count; ++i) wake_lanes(order[i], warps[order[i]].alive);
}

static void reset_warps() {
    threads_alive = launch.threads;
    warp_count = (threads_alive + 31) / 32;
    for (unsigned i = 0; i < warp_count; ++i) {
        warps[i].lanes = warps[i].alive = ~0u >> (32 - std::min(32u, threads_alive - i * 32));
        warps[i].pending_count = 0;
    }
    barrier = {};
    ready_count = 0;
    wake_block();
}

static void release_barrier_if_full() {
    if (barrier.arrived == 0 || barrier.arrived < threads_alive) return;
    for (unsigned i = 0; i < warp_count; ++i)
        if (warps[i].alive && warps[i].alive != warps[i].lanes)
            fail(barrier.instruction, "divergent barrier: lanes %#x of warp %u returned before it",
                 warps[i].lanes & ~warps[i].alive, i);
    barrier.outcome = barrier.votes;
    barrier.arrived = barrier.votes = 0;
    record_block_sync();
    wake_block();
}

[[noreturn]] __attribute__((cold)) static void fail_deadlock() {
    const Warp* warp = warps;
    while (warp->pending_count == 0) ++warp;  // a block barrier alone cannot deadlock
    const PendingCollective& pending = warp->collectives[0];
    thread = (warp - warps) * 32 + __builtin_ctz(pending.arrived);
    fail(pending.instruction, "wrong mask %#x: lanes %#x never reach this collective with it",
         pending.mask, pending.mask & ~pending.arrived);
}

static inline void suspend() {
    if (ready_count == 0) fail_deadlock();
    if (ready[ready_front % MAX_THREADS] == thread) {
        ++ready_front, --ready_count;
        return;
    }
    switch_to_next(&stack_pointers[thread]);
}

static void finish_thread() {
    check_block_overwrite();
    warps[thread / 32].alive &= ~(1u << thread % 32);
    if (--threads_alive == 0) leave_block();
    release_barrier_if_full();
    suspend();
}

template <Collective operation>
static inline unsigned get_source_lane(unsigned lane, unsigned operand, unsigned width) {
    const unsigned first = lane & -width, last = first + width - 1;
    if (operation == SHUFFLE) return first + (operand & (width - 1));
    operand %= 32;
    if (operation == SHUFFLE_UP) return lane >= first + operand ? lane - operand : lane;
    const unsigned source = operation == SHUFFLE_DOWN ? lane + operand : lane ^ operand;
    return source <= last ? source : lane;
}

// A lane that reads from outside the mask receives poison, which is valid as long as it is unused.
template <Collective operation> static void shuffle(Warp& warp, const PendingCollective& pending) {
    for (unsigned remaining = pending.mask; remaining; remaining &= remaining - 1) {
        const unsigned lane = __builtin_ctz(remaining);
        const unsigned source = get_source_lane<operation>(lane, warp.operand[lane], pending.width);
        warp.result[lane] = pending.mask >> source & 1 ? warp.value[source] : 0xa5a5a5a5a5a5a5a5;
    }
}

static unsigned find_lanes_with_value(const Warp& warp, unsigned mask, Bits value) {
    unsigned lanes = 0;
    for (unsigned lane = 0; lane < 32; ++lane) lanes |= unsigned(warp.value[lane] == value) << lane;
    return lanes & mask;
}

static void set_results(Warp& warp, unsigned lanes, Bits result) {
    for (; lanes; lanes &= lanes - 1) warp.result[__builtin_ctz(lanes)] = result;
}

static void complete_collective(Warp& warp, const PendingCollective& pending) {
    const unsigned mask = pending.mask;
    if (pending.width < 1 || pending.width > 32 || pending.width & (pending.width - 1))
        fail(pending.instruction, "shuffle width %d is not a power of two up to 32", pending.width);
    switch (pending.operation) {
    case SYNC_WARP:
        if (mask == warp.lanes) return record_warp_sync(thread / 32);
        return record_lane_sync(thread / 32, mask);
    case SHUFFLE: return shuffle<SHUFFLE>(warp, pending);
    case SHUFFLE_UP: return shuffle<SHUFFLE_UP>(warp, pending);
    case SHUFFLE_DOWN: return shuffle<SHUFFLE_DOWN>(warp, pending);
    case SHUFFLE_XOR: return shuffle<SHUFFLE_XOR>(warp, pending);
    case BALLOT: return set_results(warp, mask, find_lanes_with_value(warp, mask, 1));
    case ANY: return set_results(warp, mask, find_lanes_with_value(warp, mask, 1) != 0);
    case ALL: return set_results(warp, mask, find_lanes_with_value(warp, mask, 1) == mask);
    case MATCH_ANY:
        for (unsigned remaining = mask; remaining;) {
            const Bits value = warp.value[__builtin_ctz(remaining)];
            const unsigned peers = find_lanes_with_value(warp, mask, value);
            set_results(warp, peers, peers);
            remaining &= ~peers;
        }
    }
}

}  // namespace emu

extern "C" int emu_barrier(bool vote, int line) {
    using namespace emu;
    check_block_overwrite();
    count_step(CALLER);
    if (barrier.arrived++ && barrier.line != line)
        fail(CALLER, "divergent barrier: other threads wait at the one on line %d", barrier.line);
    barrier.line = line;
    barrier.instruction = CALLER;
    barrier.votes += vote;
    release_barrier_if_full();
    suspend();
    return barrier.outcome;
}

extern "C" emu::Bits emu_collective(emu::Collective operation, unsigned mask, emu::Bits value,
                                    unsigned operand, int width, int line) {
    using namespace emu;
    check_block_overwrite();
    count_step(CALLER);
    Warp& warp = warps[thread / 32];
    const unsigned lane = thread % 32;
    if (!(mask >> lane & 1)) fail(CALLER, "wrong mask %#x: it leaves out the calling lane", mask);
    mask &= warp.lanes;

    PendingCollective *pending = warp.collectives, *end = pending + warp.pending_count;
    while (pending < end && pending->mask != mask) ++pending;
    if (pending == end) {
        *pending = {mask, 0, operation, line, width, CALLER};
        ++warp.pending_count;
    } else if (pending->operation != operation || pending->line != line ||
               pending->width != width) {
        fail(CALLER, "wrong mask %#x: lanes %#x wait at another collective", mask,
             pending->arrived);
    }
    warp.value[lane] = value;
    warp.operand[lane] = operand;
    if ((pending->arrived |= 1u << lane) == mask) {
        complete_collective(warp, *pending);
        *pending = warp.collectives[--warp.pending_count];
        wake_lanes(thread / 32, mask);
    }
    suspend();
    return warp.result[lane];
}
