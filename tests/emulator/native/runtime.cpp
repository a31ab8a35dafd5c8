// Runs a grid, block after block in a shuffled order. One launch at a time: callers hold a lock.
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <numeric>

#include "barriers.h"
#include "memory.h"

namespace emu {

static pthread_t launching_thread;
static struct sigaction previous_handler;

// Catches the faults that no hook detects, mainly a fiber's stack overflow.
static void on_segmentation_fault(int, siginfo_t*, void* context) {
    if (!pthread_equal(pthread_self(), launching_thread)) {
        sigaction(SIGSEGV, &previous_handler, nullptr);  // the fault recurs in the previous handler
        return;
    }
    const greg_t instruction = static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP];
    fail(reinterpret_cast<const char*>(instruction) + 1, "stack overflow or invalid access");
}

class FaultTrap {
    stack_t previous_stack;

public:
    FaultTrap() {
        static char handler_stack[64 << 10];
        const stack_t stack = {handler_stack, 0, sizeof handler_stack};
        struct sigaction handler = {};
        handler.sa_sigaction = on_segmentation_fault;
        handler.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;  // it never returns
        launching_thread = pthread_self();
        sigaltstack(&stack, &previous_stack);
        sigaction(SIGSEGV, &handler, &previous_handler);
    }
    ~FaultTrap() {
        sigaction(SIGSEGV, &previous_handler, nullptr);
        sigaltstack(&previous_stack, nullptr);
    }
};

static bool map_stacks() {
    void* mapped = mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) return false;
    stacks = static_cast<char*>(mapped);
    for (unsigned i = 0; i < MAX_THREADS; ++i)
        mprotect(stacks + i * STACK_BYTES, PAGE_BYTES, PROT_NONE);
    return true;
}

static void run_thread() {
    kernel.run_thread();
    check_global_overwrite();
    finish_thread();
}

static void run_block() {
    steps_left = launch.steps_per_block;
    ++block_serial;
    block_histories.clear();
    reset_shared_for_block();
    reset_warps();
    for (unsigned i = 0; i < launch.threads; ++i) prepare_fiber(i, run_thread);
    switch_to_next(&host_stack);
}

static void run_grid() {
    const FaultTrap trap;
    random_state = launch.seed;
    reset_shared_for_launch();
    first_serial_of_launch = block_serial + 1;
    global_overwrite.address = nullptr;
    Bits stride = next_random_bits() % launch.blocks;
    while (std::gcd(stride, launch.blocks) != 1) ++stride;
    block = next_random_bits() % launch.blocks;
    for (Bits done = 0; done < launch.blocks && !launch.fault[0]; ++done) {
        block = (block + stride) % launch.blocks;
        run_block();
    }
}

}  // namespace emu

extern "C" {

unsigned emu_thread() { return emu::thread; }
unsigned emu_block() { return emu::block; }
unsigned emu_threads() { return emu::launch.threads; }
unsigned emu_blocks() { return emu::launch.blocks; }

void emu_expect_arguments(unsigned count) {
    if (count != emu::launch.argument_count)
        emu::fail(nullptr, "the kernel takes %u arguments, not %llu", count,
                  emu::launch.argument_count);
}

void emu_read_argument(unsigned position, void* value, size_t size) {
    using namespace emu;
    if (size != launch.argument_sizes[position])
        fail(nullptr, "argument %u takes %zu bytes, not %llu", position, size,
             launch.argument_sizes[position]);
    const char* argument = launch.arguments[position];
    if (size == 8) memcpy(value, argument, 8);  // constant sizes need no call
    else if (size == 4) memcpy(value, argument, 4);
    else memcpy(value, argument, size);
}

void emu_launch(emu::Launch* request) {
    using namespace emu;
    launch = *request;
    launch.get_info(&kernel);
    if (launch.threads > kernel.max_threads)
        snprintf(launch.fault, sizeof launch.fault,
                 "%llu threads are over the limit of %u in its __launch_bounds__", launch.threads,
                 kernel.max_threads);
    else if (!stacks && !map_stacks())
        snprintf(launch.fault, sizeof launch.fault, "the emulator cannot map its stacks");
    else if (!global_history && !map_global_history())
        snprintf(launch.fault, sizeof launch.fault, "the emulator cannot map its access history");
    else
        run_grid();
    *request = launch;
}

}  // extern "C"
