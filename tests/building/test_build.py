"""Building, caching and loading. Real ninja and a real linker run, on a tiny stand-in for csrc/."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fused_wgrad as fw
from fused_wgrad._build import _compile, _cuda, _extension, _toolchain
from fused_wgrad._build._host import BuildError
from fused_wgrad._cli import _info
from scripts import environment

import tiny_build
from helpers import assert_matches, operands, product

ROOT = Path(__file__).resolve().parents[2]
AMPERE = ["8.0"]


@pytest.fixture(autouse=True)
def nothing_built(tmp_path, monkeypatch):
    for name in ("TORCH_CUDA_ARCH_LIST", "FUSED_WGRAD_BACKEND", "FUSED_WGRAD_BUILD_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FUSED_WGRAD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setattr(_compile, "PREBUILT", tmp_path / "prebuilt")
    monkeypatch.setattr(_extension, "_module", None)
    monkeypatch.setattr(_extension, "_failure", None)
    monkeypatch.setattr(torch.version, "hip", None)


@pytest.fixture
def project(tmp_path, monkeypatch):
    tiny_build.lay_out(tmp_path)
    tiny_build.use(tmp_path, monkeypatch.setattr)
    return tmp_path


@pytest.fixture
def toolkits(tmp_path, monkeypatch):
    """Gives torch CUDA 13.0, and hides every nvcc but those that the test then adds."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    everywhere = _cuda._nvcc_candidates
    monkeypatch.setattr(
        _cuda, "_nvcc_candidates", lambda: (p for p in everywhere() if p.is_relative_to(tmp_path))
    )

    def add(folder, release):
        nvcc = tmp_path / folder / "bin" / "nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'\n")
        nvcc.chmod(0o755)
        return nvcc

    return add


def read(name):
    return (ROOT / name).read_text()


def builders(project, count, **options):
    return subprocess.Popen([sys.executable, tiny_build.__file__, project, str(count)], **options)


def test_builds_once_and_says_so_in_one_line(project, capsys):
    binary = _compile.build(AMPERE)
    assert _extension.import_binary(binary).__doc__ == "tiny"
    assert _compile.build(AMPERE) == _compile.find_binary(AMPERE) == binary
    assert tiny_build.compilations(project) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "compiling for 8.0" in line


def test_eight_processes_build_once(project):
    assert builders(project, 8).wait(timeout=300) == 0
    assert tiny_build.compilations(project) == 1
    assert len(list(project.glob("loaded.*"))) == 8


def test_a_killed_build_does_not_block_the_next(project):
    (project / "stall").touch()
    process = builders(project, 1, start_new_session=True)
    try:
        deadline = time.monotonic() + 300
        while tiny_build.compilations(project) == 0:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        (project / "stall").unlink()
    assert _compile.find_binary(AMPERE) is None
    assert _extension.import_binary(_compile.build(AMPERE)).__doc__ == "tiny"
    assert not list(_compile.cache_folder().glob("*.building.*"))


@pytest.mark.parametrize("prebuilt", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch, "__version__"), *((torch.version, name) for name in ("git_version", "cuda"))],
)
def test_a_binary_for_another_torch_is_never_found(project, monkeypatch, owner, name, prebuilt):
    binary = _compile.build(AMPERE, _compile.PREBUILT if prebuilt else None)
    assert _compile.find_binary(AMPERE) == binary
    monkeypatch.setattr(owner, name, "1.0")
    assert _compile.find_binary(AMPERE) is None


def test_other_sources_flags_or_gpus_need_another_binary(project, monkeypatch):
    _compile.build(AMPERE)
    assert _compile.find_binary(["8.6"]) is not None
    assert _compile.find_binary(["8.0", "9.0"]) is None
    with monkeypatch.context() as patch:
        patch.setenv("FUSED_WGRAD_BUILD_FLAGS", "-DOTHER")
        assert _compile.find_binary(AMPERE) is None
    (_compile.CSRC / "new.h").touch()
    assert _compile.find_binary(AMPERE) is None


def test_a_failed_build_shows_the_compilers_words_and_leaves_no_binary(project):
    (_compile.CSRC / "broken.cpp").write_text("#error out of cheese\n")
    with pytest.raises(BuildError, match="out of cheese"):
        _compile.build(AMPERE)
    assert _compile.find_binary(AMPERE) is None


def test_a_cache_that_cannot_be_written_is_named(project, monkeypatch):
    (project / "file").touch()
    monkeypatch.setenv("FUSED_WGRAD_CACHE", str(project / "file" / "cache"))
    with pytest.raises(BuildError, match="Set FUSED_WGRAD_CACHE"):
        _compile.build(AMPERE)


def test_without_a_matching_nvcc_the_error_names_the_extra(toolkits):
    toolkits("toolkit", "12.4")
    with pytest.raises(
        BuildError, match=r"12\.4.*cuda-toolkit\[nvcc,cccl,crt,nvvm\]==13\.0.*extra \[nvcc\]"
    ):
        _toolchain.find_toolchain()


def test_the_extra_the_error_and_make_all_pin_every_wheel_that_nvcc_runs_on():
    # nvcc's own wheel admits any nvvm and crt, and ptxas refuses the PTX of a newer nvvm.
    extra = re.search(r'^nvcc = \["(cuda-toolkit\[(.*)\])"\]$', read("pyproject.toml"), re.M)
    assert set(extra[2].split(",")) == {"nvcc", "cccl", "crt", "nvvm"}
    assert extra[1] == _cuda.NVCC_WHEELS == environment.NVCC_WHEELS


@pytest.mark.parametrize("release", ["12.0", "12.4"])
def test_an_nvcc_that_is_too_old_is_refused_or_passed_over(toolkits, monkeypatch, release):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    toolkits("toolkit", release)
    with pytest.raises(BuildError, match=rf"12\.5 or later.*\({release}\).*a CUDA 12\.8 toolkit"):
        _toolchain.find_toolchain()
    newer = toolkits("site/nvidia/cu12", "12.5")
    assert _toolchain.find_toolchain().compiler == newer


@pytest.mark.parametrize("architecture", ["10.0", "12.0+PTX"])
@pytest.mark.parametrize("wanted", ["12.6", "12.8"])
def test_the_chosen_nvcc_knows_the_architecture(toolkits, monkeypatch, wanted, architecture):
    monkeypatch.setattr(torch.version, "cuda", wanted)
    older = toolkits("toolkit", "12.6")
    with pytest.raises(BuildError, match=r"12\.8 or later.*\(12\.6\)"):
        _toolchain.find_toolchain(["9.0", architecture])
    newer = toolkits("site/nvidia/cu12", "12.9")
    assert _toolchain.find_toolchain(["9.0", architecture]).compiler == newer
    assert _toolchain.find_toolchain(["9.0"]).compiler == older
    with pytest.raises(BuildError, match=r"11\.0 need CUDA 13\.0"):
        _toolchain.find_toolchain(["11.0"])


def test_ci_tests_the_oldest_torch_that_is_claimed():
    oldest = "{}.{}".format(*environment.OLDEST_TORCH)
    assert f'"torch>={oldest}"' in read("pyproject.toml")
    assert f"torch=={oldest}.0" in read(".ci/requirements-oldest.txt").split()


@pytest.mark.parametrize(
    ("release", "wheel_wins"), [("12.4", True), ("13.1", True), ("13.0", False)]
)
def test_the_wheels_nvcc_is_used_unless_the_toolkit_matches(toolkits, release, wheel_wins):
    toolkit, wheel = toolkits("toolkit", release), toolkits("site/nvidia/cu13", "13.0")
    assert _toolchain.find_toolchain().compiler == (wheel if wheel_wins else toolkit)


def test_only_the_hopper_files_are_compiled_for_sm_90a(monkeypatch):
    monkeypatch.setattr(_cuda.Cuda, "libraries", lambda _: [])
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0a;8.0 12.0+PTX")
    architectures = _toolchain.target_architectures()
    for source in (path for path in _compile.sources(with_sm90=True) if path.suffix == ".cu"):
        command = _cuda.Cuda(Path("nvcc")).command(source, architectures)
        codes = {flag.split("code=")[-1] for flag in command if flag.startswith("-gencode")}
        portable = {"sm_80", "sm_90", "sm_120", "compute_120"}
        assert codes == ({"sm_90a"} if source.parent.name == "sm90" else portable)


def test_a_bad_architecture_is_named(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "sm_80")
    with pytest.raises(BuildError, match="TORCH_CUDA_ARCH_LIST has 'sm_80'"):
        _toolchain.target_architectures()


def test_with_no_extension_gpu_calls_raise_until_the_user_opts_out(device, toolkits, monkeypatch):
    monkeypatch.setattr(_extension, "takes", lambda _: True)  # so a CPU tensor can play the part
    input, grad_output, main_grad = operands(16, 8, 24, device)
    expected = main_grad + product(input, grad_output)
    remedies = r"(?s)extra \[nvcc\].*FUSED_WGRAD_BACKEND=reference"
    with pytest.raises(RuntimeError, match=remedies):
        fw.wgrad_accumulate(input, grad_output, main_grad)
    with pytest.raises(RuntimeError, match=remedies):
        fw.l2_norm([main_grad])
    monkeypatch.setenv("FUSED_WGRAD_BACKEND", "reference")
    fw.wgrad_accumulate(input, grad_output, main_grad)
    assert_matches(main_grad, expected)
    torch.testing.assert_close(fw.l2_norm([main_grad]).total, main_grad.norm())


def test_cpu_tensors_need_no_extension(toolkits):
    input, grad_output, main_grad = operands(16, 8, 24, "cpu")
    fw.wgrad_accumulate(input, grad_output, main_grad, overwrite=True)
    assert_matches(main_grad, product(input, grad_output))
    assert not _compile.cache_folder().exists()


def test_an_unknown_backend_variable_is_named(monkeypatch):
    monkeypatch.setenv("FUSED_WGRAD_BACKEND", "fast")
    with pytest.raises(ValueError, match="FUSED_WGRAD_BACKEND is 'fast'"):
        fw.wgrad_accumulate(*operands(4, 4, 4, "cpu"))


@pytest.mark.parametrize(
    ("gpus", "has_nvcc", "backend", "reason"),
    [
        ([], True, "", "torch sees no GPU"),
        (["8.0"], True, "", "sm90 needs a Hopper GPU; the first GPU call will compile it"),
        (["9.0"], True, "", "sm90 for the shapes"),
        (["9.0"], False, "", "GPU calls will raise"),
        (["9.0"], False, "reference", "FUSED_WGRAD_BACKEND=reference"),
    ],
)
def test_info_gives_the_back_end_and_why(toolkits, monkeypatch, gpus, has_nvcc, backend, reason):
    monkeypatch.setattr(_info, "visible_architectures", lambda: gpus)
    monkeypatch.setenv("FUSED_WGRAD_BACKEND", backend)
    if has_nvcc:
        toolkits("toolkit", "13.0")
    assert reason in _info.report().splitlines()[-1]
    assert not _compile.cache_folder().exists()


def test_the_info_command_prints_versions():
    output = subprocess.check_output([sys.executable, "-m", "fused_wgrad", "info"], text=True)
    assert fw.__version__ in output and torch.__version__ in output
