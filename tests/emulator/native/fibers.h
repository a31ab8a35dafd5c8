// One fiber per CUDA thread of the running block, their scheduler, and error reporting.
#pragma once
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <utility>

#include "interface.h"

// Saves the callee-saved registers on this stack, and restores them from another.
extern "C" __attribute__((visibility("hidden"))) void emu_switch(void** save, void* resume);
asm(R"(
    .pushsection .text
    .globl emu_switch
    .hidden emu_switch
emu_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

#define CALLER __builtin_return_address(0)

namespace emu {

constexpr unsigned MAX_THREADS = 1024;
constexpr unsigned SAVED_REGISTERS = 6;
constexpr size_t PAGE_BYTES = 4096;
constexpr size_t STACK_BYTES = 33 * PAGE_BYTES;  // the lowest page is a guard

// Mirrored by _Launch in kernels.py.
struct Launch {
    void (*get_info)(Kernel*);
    const char* const* arguments;
    const Bits* argument_sizes;
    Bits argument_count, blocks, threads, dynamic_shared_bytes, shared_bytes_allowed, seed;
    Bits steps_per_block;
    uintptr_t memory, shadow, memory_bytes;
    uintptr_t fault_offset;  // of the faulting instruction in the kernel's library, or 0
    char fault[512];
};

static Launch launch;
static Kernel kernel;
static unsigned block, thread;
static Bits steps_left;

static char* stacks;
static void* host_stack;
static void* stack_pointers[MAX_THREADS];

// A ring buffer. Woken threads go to the front, so one warp runs as far ahead as barriers allow.
static uint16_t ready[MAX_THREADS];
static unsigned ready_front, ready_count;

static Bits random_state;

static Bits next_random_bits() {
    Bits x = random_state += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
    return x ^ x >> 32;
}

static void leave_block() {
    void* abandoned;
    emu_switch(&abandoned, host_stack);
}

[[noreturn]] __attribute__((cold, format(printf, 2, 3)))
static void fail(const void* instruction, const char* format, ...) {
    va_list values;
    va_start(values, format);
    const int prefix_length = snprintf(launch.fault, 64, "block %u, thread %u: ", block, thread);
    vsnprintf(launch.fault + prefix_length, sizeof launch.fault - prefix_length, format, values);
    va_end(values);
    const char* address = static_cast<const char*>(instruction);
    if (address > kernel.image_begin && address < kernel.image_end)
        launch.fault_offset = address - 1 - kernel.image_begin;
    leave_block();
    __builtin_unreachable();
}

static inline void count_step(const void* instruction) {
    if (--steps_left == 0) fail(instruction, "infinite loop: the block exceeded steps_per_block");
}

static inline void wake(unsigned thread_index) {
    ready[--ready_front % MAX_THREADS] = thread_index;
    ++ready_count;
}

static inline void switch_to_next(void** save) {
    --ready_count;
    thread = ready[ready_front++ % MAX_THREADS];
    emu_switch(save, stack_pointers[thread]);
}

static void yield_thread() {
    if (ready_count == 0) return;
    ready[(ready_front + ready_count++) % MAX_THREADS] = thread;
    switch_to_next(&stack_pointers[thread]);
}

static void prepare_fiber(unsigned index, void (*body)()) {
    // Staggered, or the tops of all stacks would compete for the same cache sets.
    char* top = stacks + (index + 1) * STACK_BYTES - index % 16 * 256;
    void** frame = reinterpret_cast<void**>(top) - 2;
    frame[0] = reinterpret_cast<void*>(body);
    stack_pointers[index] = frame - SAVED_REGISTERS;
}

}  // namespace emu
