"""Builds the native CPU core. Everything else is declared in pyproject.toml."""

from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CORE = "kernels/paceline_kernels/cpu/core"


class BuildInParallel(build_ext):
    """Each instruction set takes up to a minute, and setuptools would compile them in turn."""

    def build_extension(self, extension: Extension) -> None:
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda one: compile_in_turn([one], **options)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extension(extension)


setup(
    cmdclass={"build_ext": BuildInParallel},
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
