// Detects conflicting global-memory accesses by two blocks of one launch, which no barrier
// can order. Blocks run one after another, so a word needs only two sets of accesses.
// Within the running block, the checks of races.h apply.
#pragma once
#include <sys/mman.h>

#include <vector>

#include "races.h"

namespace emu {

// In each set, bit 4 * access + byte marks that kind of access to that byte of the word.
struct GlobalHistory {
    uint32_t block_serial;  // of the latest block that accessed the word
    uint16_t by_latest_block, by_previous_blocks;
    uint32_t history_index : 31;  // in `block_histories`
    uint32_t is_split : 1;        // whether the word has one history per byte
};

static GlobalHistory* global_history;
static std::vector<History> block_histories;  // of the words that the running block has accessed
static uint32_t block_serial, first_serial_of_launch;

static bool map_global_history() {
    void* mapped = mmap(nullptr, launch.memory_bytes / 4 * sizeof(GlobalHistory),
                        PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped != MAP_FAILED) global_history = static_cast<GlobalHistory*>(mapped);
    return global_history;
}

// Blocks may store the same value. The hook runs before the store, so the comparison is deferred.
static struct {
    const char* address;
    size_t size;
    char before[4];
    const void* instruction;
} global_overwrite;

[[noreturn]] __attribute__((cold))
static void fail_global_race(Access access, Access previous, const void* instruction) {
    fail(instruction, "race in global memory between this %s and the %s by another block",
         ACCESS_NAMES[access], ACCESS_NAMES[previous]);
}

static inline void check_global_overwrite() {
    if (!global_overwrite.address) return;
    const char* address = std::exchange(global_overwrite.address, nullptr);
    if (memcmp(address, global_overwrite.before, global_overwrite.size))
        fail_global_race(WRITE, WRITE, global_overwrite.instruction);
}

// Splits the word's history at its first sub-word access.
static inline History& get_block_history(GlobalHistory& word, unsigned byte, bool is_sub_word) {
    if (is_sub_word && !word.is_split) {
        const History history = block_histories[word.history_index];
        word.history_index = block_histories.size(), word.is_split = true;
        block_histories.insert(block_histories.end(), 4, history);
    }
    return block_histories[word.history_index + byte];
}

template <Access access>
__attribute__((always_inline))
static inline void check_global_races(size_t offset, const char* address, size_t size,
                                      const void* instruction) {
    if (access != READ) check_global_overwrite(), check_block_overwrite();
    for (size_t position = offset, end = offset + size; position < end;) {
        const size_t count = std::min(end - position, 4 - position % 4);
        const unsigned bytes = ((1u << count) - 1) << position % 4;
        GlobalHistory& history = global_history[position / 4];
        if (history.block_serial != block_serial) {
            const bool is_same_launch = history.block_serial >= first_serial_of_launch;
            const uint16_t previous = history.by_latest_block | history.by_previous_blocks;
            history = {block_serial, 0, is_same_launch ? previous : uint16_t(0),
                       uint32_t(block_histories.size()), false};
            block_histories.emplace_back();
        }
        const bool is_sub_word = count < 4 || history.is_split;
        for (size_t byte = position % 4; byte < position % 4 + (is_sub_word ? count : 1); ++byte)
            record_access<access>(get_block_history(history, byte, is_sub_word), address, size,
                                  instruction);
        history.by_latest_block |= bytes << 4 * access;
        for (const Access previous : {READ, WRITE, ATOMIC}) {
            if (!(history.by_previous_blocks >> 4 * previous & bytes)) continue;
            if (previous != access) fail_global_race(access, previous, instruction);
            if (access != WRITE) continue;
            global_overwrite = {address + (position - offset), count, {}, instruction};
            memcpy(global_overwrite.before, global_overwrite.address, count);
        }
        position += count;
    }
}

}  // namespace emu
