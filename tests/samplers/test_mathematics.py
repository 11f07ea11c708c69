"""`sampler_exp` and `sampler_log`, built as any sampler is, against `decimal`."""

import base64
import hashlib
import math
import random
import struct
import sys
from decimal import Context, Decimal

import pytest
import wasmtime

from tests.support.samplers import compile_c

EXACT = Context(prec=40)
TINIEST, SMALLEST_NORMAL, LARGEST = 5e-324, sys.float_info.min, sys.float_info.max
CONSTANTS = [n / 7 for n in range(1, 200)]

# Before the header had its own, samplers defined such names.
SOURCE = """
#define LN2 0.693f
#define LOG2E 1.443f
#include <logitd_sampler.h>

float expf(float x) { return x * LOG2E; }
float logf(float x) { return x * LN2; }
double exp(double x) { return 0; }
double log(double x) { return 0; }
float fast_exp, sampler_expf, sampler_logf, sampler_log2, ln2, bits, series;

void sampler_step(Ctx *ctx) {}

#define EXPORT(name) __attribute__((export_name(#name), flatten)) double call_##name
EXPORT(exp)(double x) { return sampler_exp(x); }
EXPORT(log)(double x) { return sampler_log(x); }
EXPORT(folded)(int index) {
    switch (index) { CASES }
    return 0;
}
"""


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    calls = [f"sampler_{name}({x.hex()})" for name in ("exp", "log") for x in CONSTANTS]
    cases = "\n".join(f"case {index}: return {call};" for index, call in enumerate(calls))
    source = tmp_path_factory.mktemp("mathematics") / "functions.c"
    source.write_text(SOURCE.replace("CASES", cases))
    store = wasmtime.Store()
    module = wasmtime.Module(store.engine, base64.b64decode(compile_c(source)))
    exports = wasmtime.Instance(store, module, []).exports(store)
    return lambda name, argument: exports[name](store, argument)


def arguments(name, count):
    """Made by exact arithmetic, so that they too are the same everywhere."""
    draw = random.Random(0)

    def between(low, high):
        return [draw.uniform(low, high) for _ in range(count)]

    near_0 = [math.ldexp(x, -draw.randrange(60)) for x in between(-0.5, 0.5)]
    if name == "exp":
        edges = [709.782712893384, -745.1332191019411, -708.3964185322641, TINIEST]
        return edges + near_0 + between(-30, 3) + between(-745, 709.7) + between(-745, -708)
    anywhere = [math.ldexp(x, draw.randrange(-1074, 1024)) for x in between(1, 2)]
    denormal = between(TINIEST, SMALLEST_NORMAL)
    edges = [TINIEST, SMALLEST_NORMAL, LARGEST, 1 - 2**-53, 1 + 2**-52]
    return edges + [1 + x for x in near_0] + between(0.3, 3) + anywhere + denormal


@pytest.mark.parametrize("count", [400, pytest.param(4_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "exact"), [("exp", EXACT.exp), ("log", EXACT.ln)])
def test_the_error_is_under_one_ulp(call, name, exact, count):
    def ulps(x):
        true = exact(Decimal(x))
        return abs(Decimal(call(name, x)) - true) / Decimal(math.ulp(float(true)))

    assert max(map(ulps, arguments(name, count))) < 1


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("exp", [0.0, -0.0], 1.0),
        ("exp", [709.7827128933841, 710.0, 711.0, LARGEST, math.inf], math.inf),
        ("exp", [-745.1332191019412, -746.0, -747.0, -LARGEST, -math.inf], 0.0),
        ("exp", [math.nan, -math.nan], math.nan),
        ("log", [1.0], 0.0),
        ("log", [0.0, -0.0], -math.inf),
        ("log", [math.inf], math.inf),
        ("log", [-TINIEST, -1.0, -math.inf, math.nan, -math.nan], math.nan),
    ],
)
def test_the_ends_of_the_range(call, name, given, expected):
    assert {struct.pack("<d", call(name, x)) for x in given} == {struct.pack("<d", expected)}


def test_the_compiler_works_out_the_bits_that_a_run_gives(call):
    run = [call(name, x) for name in ("exp", "log") for x in CONSTANTS]
    assert [call("folded", index) for index in range(len(run))] == run


def test_the_bits_never_move(call):
    values = [call(name, x) for name in ("exp", "log") for x in arguments(name, 100)]
    assert (
        hashlib.sha256(struct.pack(f"<{len(values)}d", *values)).hexdigest()[:16]
        == "67fb9e45c83d4304"
    )
