"""What the build chooses for a ROCm torch. CI gives these choices to a real HIP compiler."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fused_wgrad._build import _compile, _extension, _rocm, _toolchain
from fused_wgrad._build._host import BuildError


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """A ROCm 7 torch that sees one MI300, and the only ROCm installation."""
    root = tmp_path / "rocm"
    for name in ("llvm/bin/clang++", "include/hipblaslt/hipblaslt.h", "include/hip/hip_version.h"):
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text("#define HIP_VERSION_MAJOR 7\n")
    monkeypatch.setenv("ROCM_PATH", str(root))
    monkeypatch.setenv("FUSED_WGRAD_CACHE", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.delenv("PYTORCH_ROCM_ARCH", raising=False)
    everywhere = _rocm._roots
    monkeypatch.setattr(
        _rocm, "_roots", lambda: (p for p in everywhere() if p.is_relative_to(tmp_path))
    )
    monkeypatch.setattr(_rocm, "loaded_library", lambda name: Path(f"/wheel/lib{name}.so"))
    monkeypatch.setattr(torch.version, "hip", "7.1.25424")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    mi300 = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mi300)
    return root


def steps(architectures):
    text = _compile._ninja_file(_toolchain.find_toolchain(), architectures)
    return [line.split()[2:] for line in text.splitlines() if line.startswith("  line = ")]


def test_every_source_but_hoppers_is_compiled_for_hip(root):
    *compiles, _ = steps(["gfx90a", "gfx942"])
    by_source = {Path(step[step.index("-c") + 1]): step for step in compiles}
    sources = {*_compile.CSRC.rglob("*.cu"), *_compile.CSRC.rglob("*.cpp")}
    assert set(by_source) == {
        path for path in sources if {"sm90", "autograd"}.isdisjoint(path.parts)
    }
    for source, step in by_source.items():
        assert {"-DFUSED_WGRAD_ROCM", "-D__HIP_PLATFORM_AMD__=1", "-fPIC"} <= set(step)
        assert "-DFUSED_WGRAD_SM90" not in step
        if source.suffix == ".cu":
            assert step[:3] == [str(root / "llvm/bin/clang++"), "-x", "hip"]
            assert {"--offload-arch=gfx90a", "--offload-arch=gfx942"} <= set(step)


def test_links_the_hipblaslt_and_runtime_that_torch_loaded():
    libraries = [word for word in steps(["gfx942"])[-1] if word.startswith("/wheel/")]
    assert libraries == ["/wheel/libhipblaslt.so", "/wheel/libamdhip64.so"]


def test_architectures_are_the_users_else_the_gpus_else_torchs(monkeypatch):
    assert _toolchain.target_architectures() == ["gfx942"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(_rocm, "built_architectures", lambda: "gfx908 gfx950")
    assert _toolchain.target_architectures() == ["gfx908", "gfx950"]
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx90a:xnack-;gfx1100 gfx90a")
    assert _toolchain.target_architectures() == ["gfx1100", "gfx90a"]
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "mi300")
    with pytest.raises(BuildError, match="PYTORCH_ROCM_ARCH has 'mi300'"):
        _toolchain.target_architectures()


def test_first_use_builds_for_the_gpu_and_the_users_list(monkeypatch):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx90a")
    monkeypatch.setattr(_extension, "_module", None)
    monkeypatch.setattr(_extension, "_failure", None)
    monkeypatch.setattr(_extension, "_settings", [])
    monkeypatch.setattr(_extension, "import_binary", lambda built: built)
    monkeypatch.setattr(_compile, "build", lambda architectures: architectures)
    assert _extension.load() == ["gfx90a", "gfx942"]


def test_a_binary_serves_only_its_own_architectures(tmp_path):
    binary = tmp_path / f"{_compile.fingerprint()}_gfx90a_gfx942.so"
    binary.touch()
    assert _compile.find_binary(["gfx942"]) == binary
    assert _compile.find_binary(["gfx950"]) is None


def test_another_major_version_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4.1")
    with pytest.raises(BuildError, match=r"needs ROCm 6.*\(HIP 7\)"):
        _toolchain.find_toolchain()


@pytest.mark.parametrize("name", ["include/hipblaslt/hipblaslt.h", "llvm/bin/clang++"])
def test_a_missing_part_is_named(root, name):
    (root / name).unlink()
    with pytest.raises(BuildError, match="hipblaslt-dev") as caught:
        _toolchain.find_toolchain()
    assert f"{Path(name).name})" in str(caught.value)


@pytest.fixture
def site(root, tmp_path, monkeypatch):
    """The packages of a torch whose ROCm came from pip, on a machine with no other."""
    monkeypatch.delenv("ROCM_PATH")
    (tmp_path / "site" / "rocm_sdk").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "site"


def test_a_rocm_from_pip_is_found(root, site):
    devel = root.rename(site / "_rocm_sdk_devel")
    bitcode = devel / "lib/llvm/amdgcn/bitcode"
    bitcode.parents[2].mkdir()
    (devel / "llvm").rename(devel / "lib/llvm")
    bitcode.mkdir(parents=True)
    command = _toolchain.find_toolchain().command(Path("kernel.cu"), ["gfx942"])
    assert command[0] == str(devel / "lib/llvm/bin/clang++")
    assert {f"--rocm-path={devel}", f"--rocm-device-lib-path={bitcode}"} <= set(command)


def test_a_rocm_from_pip_that_is_not_unpacked_says_how_to(site):
    with pytest.raises(BuildError, match=r"rocm\[devel\].*rocm-sdk init"):
        _toolchain.find_toolchain()
