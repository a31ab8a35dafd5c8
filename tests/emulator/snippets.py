"""Inline kernel sources for the tests of the emulator and of kernel launching."""

from gpuforest.backends.cuda.launch import Program

PRELUDE = """
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;
constexpr u32 ALL = 0xffffffffu;
extern __shared__ u64 dynamic_shared[];
#line 1 "snippet.cu"
"""


def make_source(bodies, parameters="i32* out, i32 n", helpers=""):
    """Return one source with a kernel per named body, so that many tests share a compilation."""
    kernels = (
        f'extern "C" __global__ void {name}({parameters}) {{ const i32 t = threadIdx.x; {body} }}'
        for name, body in bodies.items()
    )
    return PRELUDE + helpers + "\n".join(kernels) + "\n"


def make_program(text, **defines):
    return Program(PRELUDE + text, **defines)
