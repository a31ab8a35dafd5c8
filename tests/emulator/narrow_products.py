"""Find 32-bit products of two run-time values that are later widened to 64 bits.

Such a product overflows only on inputs of billions of elements, which the emulator cannot run. It
is therefore found in g++'s SSA form of the source, by following each product through arithmetic
and copies to a 64-bit conversion (every pointer offset is one) or to a return.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from tests.emulator import build

_LOCATION = re.compile(r"\[([\w./-]+):(\d+):\d+(?: discrim \d+)?\] ")
_NAME = r"[\w.]*_\d+(?:\(D\))?"
_DECLARATION = re.compile(r"(?:const )?(?:i32|u32|int|unsigned int) ([\w.]+)")
_PRODUCT = re.compile(rf"({_NAME}) = {_NAME} \* {_NAME};")
_WIDENING = re.compile(
    rf"(?:\S+ = \((?:const )?(?:i64|u64|sizetype|long[\w ]*)\)|return) ({_NAME});"
)
_PROPAGATION = re.compile(
    rf"(?:# )?({_NAME}) = (PHI <.*>|(?:\([\w ]+\) )?\S+(?: (?:[-+*]|<<) \S+)?;)"
)


class NarrowProduct(NamedTuple):
    file_name: str
    function: str
    line: int


def find_narrow_products(source, options):
    """Return the set of `NarrowProduct` in CUDA source."""
    sections = re.split(r"^;; Function (.*)$", build.dump_ssa(source, options), flags=re.MULTILINE)
    products = set()
    for header, body in zip(sections[1::2], sections[2::2], strict=True):
        function = re.sub(r"<.*>", "", header.split(" (")[0]).split("(")[0]
        products |= {NarrowProduct(name, function, line) for name, line in _find_in_function(body)}
    return {product for product in products if product.file_name.endswith((".cu", ".cuh"))}


def _find_in_function(body):
    narrow_variables, locations, widened, operands = set(), {}, [], defaultdict(list)
    for text in body.splitlines():
        location, statement = _LOCATION.search(text), _LOCATION.sub("", text).strip()
        if declaration := _DECLARATION.fullmatch(statement.removesuffix(";")):
            narrow_variables.add(declaration[1])
        elif product := _PRODUCT.fullmatch(statement):
            if {product[1], product[1].rpartition("_")[0]} & narrow_variables:
                locations[product[1]] = location[1], int(location[2])
        elif widening := _WIDENING.fullmatch(statement):
            widened.append(widening[1])
        elif propagation := _PROPAGATION.fullmatch(statement):
            operands[propagation[1]] = re.findall(_NAME, propagation[2])
    reached = set()
    while widened:
        if (name := widened.pop()) not in reached:
            reached.add(name)
            widened += operands[name]
    return {locations[name] for name in reached & locations.keys()}
