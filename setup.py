"""Compiles the extensions ahead of time if a GPU build of torch is there to compile against.

That is so under `pip install --no-build-isolation`. An isolated build has no torch and makes a pure
wheel, which compiles at its first fused call.
"""

import importlib
import shutil
import sys
from pathlib import Path
from types import ModuleType

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


def has_gpu_torch() -> bool:
    try:
        import torch
    except ImportError:
        return False
    return bool(torch.version.cuda or torch.version.hip)


def import_from_package(name: str) -> ModuleType:
    """One module, without running the package's `__init__`."""
    package = sys.modules.setdefault("fused_wgrad_setup", ModuleType("fused_wgrad_setup"))
    package.__path__ = [str(ROOT / "fused_wgrad")]
    return importlib.import_module(f"fused_wgrad_setup._build.{name}")


def compile_extensions() -> list[Path]:
    build = import_from_package("_compile")
    try:
        architectures = import_from_package("_toolchain").target_architectures()
        return [build.build(architectures), build.build_autograd()]
    except build.BuildError as error:
        sys.exit(f"fused_wgrad: {error}")


class BuildWithExtension(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "fused_wgrad")
        shutil.rmtree(package, ignore_errors=True)  # nothing from an earlier build
        super().run()
        binaries = compile_extensions() if has_gpu_torch() else []
        if self.editable_mode:  # a checkout has the sources, and finds the binary in the cache
            return
        shutil.copytree(ROOT / "csrc", package / "csrc")
        for binary in binaries:
            (package / "_prebuilt").mkdir(exist_ok=True)
            shutil.copy(binary, package / "_prebuilt")


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return has_gpu_torch()


setup(cmdclass={"build_py": BuildWithExtension}, distclass=MaybeBinary)
