"""Builds the native CPU core. Everything else is declared in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

CORE = "kernels/paceline_kernels/cpu/core"

setup(
    ext_modules=[
        Extension(
            "paceline_kernels.cpu._core",
            sources=sorted(glob(f"{CORE}/*.cpp")),
            depends=sorted(glob(f"{CORE}/*.h")),
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-g0",
                "-pthread",
                # Fused multiply-adds only where written, so that a loop's vector body and its
                # scalar tail round alike.
                "-ffp-contract=off",
                "-fno-math-errno",
                "-fno-trapping-math",
                "-Wno-psabi",  # Wide vectors pass only between inlined functions.
            ],
            extra_link_args=["-pthread"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,  # Without a compiler, the torch reference runs.
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
