"""Builds the native libraries; pyproject.toml has everything else. A failed build costs speed, not the install."""

import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

native = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "icefall_stable" / "native" / "build.py")))


class BuildLibraries(build_ext):
    user_options = [  # noqa: RUF012
        *build_ext.user_options,
        ("part=", None, "build only these parts, such as losses,model"),
        ("level=", None, "build only these levels, such as generic,avx2,cuda"),
        ("strict", None, "fail when a library does not build"),
    ]
    boolean_options = [*build_ext.boolean_options, "strict"]  # noqa: RUF012
    part = level = strict = None

    def run(self):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            failures = {failure for failure in pool.map(self._build, self._libraries()) if failure}
        if failures:
            print(
                "icefall_stable: some native code was not built, so slower plain-torch code will run in its place. "
                "`icefall-stable doctor` shows what works. Cause: " + "\n".join(sorted(failures)),
                file=sys.stderr,
            )
            if self.strict:
                sys.exit(1)

    def get_outputs(self):
        return [str(path) for path in Path(self.build_lib).glob("icefall_stable/*/csrc/*.so")]

    def get_output_mapping(self):
        built = Path().glob("icefall_stable/*/csrc/*.so") if self.inplace else []
        return {str(self.build_lib / path): str(path) for path in built}

    def _libraries(self):
        parts = self.part.split(",") if self.part else native.parts()
        levels = ([native.CUDA] if native.find_nvcc() and native.find_compiler() else []) + native.vector_levels()
        levels = self.level.split(",") if self.level else levels
        return [(part, level) for level in levels for part in parts if native.sources(part, level)]

    def _build(self, library):
        package = native.PACKAGE if self.inplace else Path(self.build_lib, "icefall_stable")
        try:
            native.build_library(*library, package)
        except native.BuildError as error:
            return str(error)
        return None


class PlatformWheel(bdist_wheel):
    def get_tag(self):
        """The libraries use no Python interface, so one wheel serves every Python on the platform."""
        return "py3", "none", super().get_tag()[2]


class NativeDistribution(Distribution):
    def has_ext_modules(self):
        return True


setup(distclass=NativeDistribution, cmdclass={"build_ext": BuildLibraries, "bdist_wheel": PlatformWheel})
