"""The instruction sets that machine code can be compiled for, so that it runs on other CPUs."""

from typing import NamedTuple


class CpuTarget(NamedTuple):
    """The values of NUMBA_CPU_NAME and NUMBA_CPU_FEATURES."""

    name: str
    features: str


# In order of preference. x86-64-v3 has AVX2, as x86 servers have had since 2015.
_PORTABLE_TARGETS = (
    CpuTarget("x86-64-v3", "+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"),
    CpuTarget("generic", ""),
)


def list_portable_targets(host: CpuTarget) -> list[CpuTarget]:
    """Return the portable targets whose code runs on `host`, the fastest first."""
    available = {"", *host.features.split(",")}
    return [target for target in _PORTABLE_TARGETS if available >= set(target.features.split(","))]
