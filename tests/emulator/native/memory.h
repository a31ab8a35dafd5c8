// Checks every load, store and atomic against a shadow byte for each byte of device memory.
#pragma once
#include "global_races.h"

// Dynamic shared memory comes first; each __shared__ declaration follows after a gap.
extern "C" { alignas(4096) char emu_shared_memory[emu::SHARED_SPACE]; }

namespace emu {

// Mirrored in memory.py.
constexpr uint8_t UNALLOCATED = 0, UNWRITTEN = 1, WRITTEN = 2, POISON = 0xa5;

constexpr size_t SHARED_GAP = 1024, MAX_STATIC_SHARED_BYTES = 48 << 10;

static uint8_t shared_shadow[SHARED_SPACE];
static size_t shared_space_used, static_shared_bytes;
static struct { size_t offset, size; } shared_regions[SHARED_SPACE / SHARED_GAP + 1];
static unsigned shared_region_count;
static Bits launch_count;

static void poison_shared(size_t offset, size_t size) {
    memset(emu_shared_memory + offset, POISON, size);
    memset(shared_shadow + offset, UNWRITTEN, size);
    memset(word_is_split + offset / 4, false, size / 4 + 1);
}

static void add_shared_region(size_t offset, size_t size) {
    shared_regions[shared_region_count++] = {offset, size};
    shared_space_used = offset + size;
    poison_shared(offset, size);
}

static void reset_shared_for_launch() {
    ++launch_count;
    memset(shared_shadow, UNALLOCATED, shared_space_used);
    shared_region_count = static_shared_bytes = 0;
    block_overwrite.address = nullptr;
    add_shared_region(0, launch.dynamic_shared_bytes);
}

static void reset_shared_for_block() {
    for (unsigned i = 0; i < shared_region_count; ++i)
        poison_shared(shared_regions[i].offset, shared_regions[i].size);
    record_block_sync();
}

// A read is uninitialized only if none of its bytes was written (structs have padding) and all
// still contain poison (no hook sees the store of a call's result).
template <Access access>
__attribute__((noinline))
static void check_bytes(uint8_t* shadow, const char* address, size_t size, const char* space,
                        const void* instruction) {
    bool is_uninitialized = true;
    for (size_t i = 0; i < size; ++i) {
        if (shadow[i] == UNALLOCATED)
            fail(instruction, "out-of-bounds %s of %zu bytes in %s memory", ACCESS_NAMES[access],
                 size, space);
        is_uninitialized &= shadow[i] == UNWRITTEN && uint8_t(address[i]) == POISON;
    }
    if (access != WRITE && is_uninitialized)
        fail(instruction, "%s of %zu bytes of %s memory that was never written",
             ACCESS_NAMES[access], size, space);
    if (access != READ) memset(shadow, WRITTEN, size);
}

static inline bool has_uniform_state(const uint8_t* shadow, size_t size, uint8_t state) {
    if (size > 8) return false;
    Bits states = 0;
    memcpy(&states, shadow, size);
    return states == 0x0101010101010101ull * state >> (64 - 8 * size);
}

template <Access access>
__attribute__((always_inline))
static inline void check_shadow(uint8_t* shadow, const char* address, size_t size,
                                const char* space, const void* instruction) {
    if (has_uniform_state(shadow, size, WRITTEN)) return;
    if (access == WRITE && has_uniform_state(shadow, size, UNWRITTEN))
        memset(shadow, WRITTEN, size);
    else
        check_bytes<access>(shadow, address, size, space, instruction);
}

// `shadowed_as` differs from `access` for atomicExch, which may be the first write to an address.
template <Access access, Access shadowed_as = access>
__attribute__((always_inline))
static inline void check_access(const void* pointer, size_t size, const void* instruction) {
    const char* address = static_cast<const char*>(pointer);
    const uintptr_t raw_address = uintptr_t(pointer);
    count_step(instruction);
    if (access != ATOMIC && raw_address - uintptr_t(stacks + thread * STACK_BYTES) < STACK_BYTES)
        return;
    if (const size_t offset = raw_address - launch.memory; offset < launch.memory_bytes - size) {
        uint8_t* shadow = reinterpret_cast<uint8_t*>(launch.shadow + offset);
        check_shadow<shadowed_as>(shadow, address, size, "global", instruction);
        check_global_races<access>(offset, address, size, instruction);
    } else if (const size_t offset = raw_address - uintptr_t(emu_shared_memory);
               offset < SHARED_SPACE - size) {
        check_races<access>(offset, address, size, instruction);
        check_shadow<shadowed_as>(shared_shadow + offset, address, size, "shared", instruction);
    } else if (address < kernel.image_begin || address >= kernel.image_end) {
        fail(instruction, "out-of-bounds %s of %zu bytes at %#zx, which is not device memory",
             ACCESS_NAMES[access], size, size_t(raw_address));
    }
}

static inline void check_alignment(const void* address, size_t size, const void* instruction) {
    if (uintptr_t(address) % size) fail(instruction, "misaligned access of %zu bytes", size);
}

}  // namespace emu

extern "C" {

void* emu_static_shared(emu::SharedSlot* slot, size_t size, size_t alignment) {
    using namespace emu;
    if (slot->launch == launch_count) return slot->address;
    static_shared_bytes += size;
    // Aligned as declared and no better, to catch a cast to a wider type.
    const size_t offset = (shared_space_used / SHARED_GAP + 2) * SHARED_GAP + alignment;
    if (static_shared_bytes > MAX_STATIC_SHARED_BYTES || offset + size > SHARED_SPACE ||
        static_shared_bytes + launch.dynamic_shared_bytes > launch.shared_bytes_allowed)
        fail(CALLER, "%zu static and %llu dynamic bytes of shared memory are over the limit",
             static_shared_bytes, launch.dynamic_shared_bytes);
    add_shared_region(offset, size);
    *slot = {launch_count, emu_shared_memory + offset};
    return slot->address;
}

emu::Bits emu_begin_atomic(void* address, unsigned size, bool needs_old_value) {
    using namespace emu;
    // Interleave threads, so that atomics complete in any order and atomicCAS sometimes fails.
    if (next_random_bits() % 8 == 0) {
        check_block_overwrite();
        yield_thread();
    }
    check_alignment(address, size, CALLER);
    if (!needs_old_value) check_access<ATOMIC, WRITE>(address, size, CALLER);
    else if (size == 4) check_access<ATOMIC>(address, 4, CALLER);
    else check_access<ATOMIC>(address, size, CALLER);
    if (size == 4) return *static_cast<uint32_t*>(address);
    return size == 8 ? *static_cast<Bits*>(address) : *static_cast<uint16_t*>(address);
}

void emu_end_atomic(void* address, unsigned size, emu::Bits value) {
    if (size == 4) *static_cast<uint32_t*>(address) = value;
    else if (size == 8) *static_cast<emu::Bits*>(address) = value;
    else *static_cast<uint16_t*>(address) = value;
}

// The calls that -fsanitize=thread puts before each load and store. Those for 16 bytes also serve
// structs aligned to 8, so uint4's alignment is checked by type_mismatch_v1 below.
#define ACCESS_HOOK(name, access, size)                            \
    void name##size(void* address) {                               \
        emu::check_alignment(address, std::min(size, 8), CALLER);  \
        emu::check_access<access>(address, size, CALLER);          \
    }
#define ACCESS_HOOKS(size) \
    ACCESS_HOOK(__tsan_read, emu::READ, size) ACCESS_HOOK(__tsan_write, emu::WRITE, size)
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
void __tsan_read_range(void* at, size_t size) { emu::check_access<emu::READ>(at, size, CALLER); }
void __tsan_write_range(void* at, size_t size) { emu::check_access<emu::WRITE>(at, size, CALLER); }
void __tsan_init() {}

// The calls that -fsanitize=undefined makes where a GPU and this CPU could disagree.
#define UNDEFINED_HOOK(name, message) \
    void __ubsan_handle_##name##_abort() { emu::fail(CALLER, message); }
UNDEFINED_HOOK(type_mismatch_v1, "misaligned access")
UNDEFINED_HOOK(out_of_bounds, "out-of-bounds index into an array of fixed size")
UNDEFINED_HOOK(shift_out_of_bounds, "shift by a negative count, or by the type's width or more")
UNDEFINED_HOOK(divrem_overflow, "integer division by zero, or one that overflows")
UNDEFINED_HOOK(add_overflow, "signed overflow in an addition")
UNDEFINED_HOOK(sub_overflow, "signed overflow in a subtraction")
UNDEFINED_HOOK(mul_overflow, "signed overflow in a multiplication")
UNDEFINED_HOOK(negate_overflow, "signed overflow in a negation")
UNDEFINED_HOOK(float_cast_overflow, "cast of a float that the integer type cannot represent")

}  // extern "C"
