"""Prints the path of an interpreter that has torch, ninja and the packages named, for the Makefile.

That is this interpreter if it has them all. Otherwise it is a virtual environment on top of this
one, so that an existing torch is used and nothing is installed outside the checkout.
"""

import importlib.metadata
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

VENV = Path(__file__).resolve().parents[1] / ".venv"
OLDEST_TORCH = (2, 11)
NVCC_WHEELS = "cuda-toolkit[nvcc,cccl,crt,nvvm]"  # the extra [nvcc]
TORCH_WITHOUT_GPU = "torch==2.13.0"  # the release that CI tests on the CPU


def version_of(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_met(requirement: str) -> bool:
    name, _, wanted = requirement.partition("==")
    found = version_of(name)
    return found is not None and wanted in ("", found)


def has_nvidia_gpu() -> bool:
    smi = shutil.which("nvidia-smi")
    return smi is not None and subprocess.run([smi, "-L"], capture_output=True).returncode == 0


def missing_torch() -> list[str]:
    found = version_of("torch")
    if found is not None:
        if tuple(map(int, found.split(".")[:2])) < OLDEST_TORCH:
            sys.exit(f"{sys.executable} has torch {found}. Upgrade it, or set PYTHON to another.")
        return []
    if has_nvidia_gpu():
        return ["torch>={}.{}".format(*OLDEST_TORCH), "numpy", NVCC_WHEELS]
    if Path("/dev/kfd").exists() and shutil.which("rocminfo"):
        sys.exit("This machine has an AMD GPU. Install a ROCm build of torch first.")
    return [TORCH_WITHOUT_GPU, "numpy"]


def missing_nvcc() -> list[str]:
    """NVIDIA's compiler wheels, for a GPU whose torch has no toolkit to go with it."""
    pinned = version_of("cuda-toolkit")
    if pinned is None or int(pinned.split(".")[0]) < 13 or not has_nvidia_gpu():
        return []
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    compilers = [
        shutil.which("nvcc"),
        *(shutil.which(f"{home}/bin/nvcc") for home in homes if home),
    ]
    release = f"release {pinned.split('.')[0]}."
    for nvcc in filter(None, compilers):
        if release in subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout:
            return []
    return [] if is_met("nvidia-cuda-nvcc") else [f"{NVCC_WHEELS}=={pinned}"]


def missing(requirements: list[str]) -> list[str]:
    ninja = [] if shutil.which("ninja") or is_met("ninja") else ["ninja"]
    others = [requirement for requirement in requirements if not is_met(requirement)]
    return [*missing_torch(), *missing_nvcc(), *ninja, *others]


def layered_python() -> Path:
    """Creates VENV if need be. `--system-site-packages` would skip a parent that is a venv too."""
    python, parent = VENV / "bin" / "python", VENV / "parent"
    if not parent.exists() or parent.read_text() != sys.executable:
        if VENV.exists() and not parent.exists():
            sys.exit(f"{VENV} was not made by `make`. Activate it, or remove it.")
        shutil.rmtree(VENV, ignore_errors=True)
        VENV.mkdir()
        parent.touch()
        venv.create(VENV, symlinks=True, with_pip=version_of("pip") is None)
        folders = [
            *site.getsitepackages(),
            *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE),
        ]
        lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
        (next(VENV.glob("lib/python*/site-packages")) / "parent.pth").write_text("".join(lines))
        if ninja := shutil.which("ninja", path=sysconfig.get_path("scripts")):
            (python.parent / "ninja").symlink_to(ninja)
        parent.write_text(sys.executable)
    return python


def main(requirements: list[str]) -> None:
    needed = missing(requirements)
    if needed and Path(sys.prefix).resolve() != VENV.resolve():
        python = layered_python()
        os.execv(python, [str(python), __file__, *requirements])
    if needed:
        print(f"Installing into {VENV}: {' '.join(needed)}", file=sys.stderr)
        install = subprocess.run(
            [sys.executable, "-m", "pip", "install", *needed], stdout=sys.stderr
        )
        if install.returncode != 0:
            sys.exit(install.returncode)
    print(sys.executable)


if __name__ == "__main__":
    main(sys.argv[1:])
