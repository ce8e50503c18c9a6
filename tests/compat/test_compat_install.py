"""What `compat.install()` does to imports, and `python -m fused_wgrad run`."""

import importlib
import importlib.util
import os
import subprocess
import sys
import warnings
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import pytest

import fused_wgrad as fw
from fused_wgrad._cli._main import main
from fused_wgrad.compat import _apex

NAMES = ("amp_C", "fused_weight_gradient_mlp_cuda", "apex", "apex.multi_tensor_apply")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only folder in which apex's modules can be found."""
    for name in (*NAMES, "megatron.core"):
        monkeypatch.setitem(sys.modules, name, None)  # so that it is put back afterwards
        del sys.modules[name]
    others = [
        folder
        for folder in sys.path
        if not any(PathFinder.find_spec(name, [folder]) for name in NAMES)
    ]
    monkeypatch.setattr(sys, "path", [str(tmp_path), *others])
    return tmp_path


def test_the_three_modules_appear_but_no_top_level_apex(site):
    fw.compat.install()
    import amp_C
    import fused_weight_gradient_mlp_cuda
    from apex.multi_tensor_apply import MultiTensorApply, multi_tensor_applier

    assert amp_C.multi_tensor_scale is _apex.multi_tensor_scale
    assert fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32 is _apex.wgrad_gemm_accum_fp32
    assert multi_tensor_applier.available
    assert MultiTensorApply(7)(lambda *given: given, "flag", [], 1) == (7, "flag", [], 1)
    assert importlib.util.find_spec("amp_C").name == "amp_C"
    with pytest.raises(AttributeError, match="multi_tensor_adam is not among the calls"):
        _ = amp_C.multi_tensor_adam
    for name in ("apex", "apex.optimizers"):
        with pytest.raises(ImportError):
            importlib.import_module(name)


def test_a_second_call_changes_nothing_even_after_megatron_is_imported(site):
    fw.compat.install()
    first = [sys.modules.get(name) for name in NAMES]
    sys.modules["megatron.core"] = ModuleType("megatron.core")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fw.compat.install()
    assert [sys.modules.get(name) for name in NAMES] == first


def test_it_warns_if_megatron_was_imported_first(site):
    sys.modules["megatron.core"] = ModuleType("megatron.core")
    with pytest.warns(RuntimeWarning, match="Megatron was imported before"):
        fw.compat.install()


@pytest.mark.parametrize("imported_first", [False, True])
def test_an_installed_apex_keeps_its_other_kernels(site, imported_first):
    (site / "amp_C.py").write_text("multi_tensor_adam = multi_tensor_l2norm = 'theirs'")
    (site / "apex").mkdir()
    (site / "apex/__init__.py").touch()
    (site / "apex/multi_tensor_apply.py").write_text("multi_tensor_applier = 'theirs'")
    if imported_first:
        importlib.import_module("amp_C")
        importlib.import_module("apex")
    fw.compat.install()
    import amp_C
    import apex.multi_tensor_apply

    assert amp_C.multi_tensor_l2norm is _apex.multi_tensor_l2norm
    assert amp_C.multi_tensor_adam == apex.multi_tensor_apply.multi_tensor_applier == "theirs"


def test_a_broken_extension_and_an_unrelated_apex_folder_do_not_get_in_the_way(site):
    (site / "amp_C.py").write_text("raise ImportError('undefined symbol')")
    (site / "apex").mkdir()
    fw.compat.install()
    import amp_C
    from apex.multi_tensor_apply import multi_tensor_applier

    assert amp_C.multi_tensor_l2norm is _apex.multi_tensor_l2norm
    assert multi_tensor_applier is _apex.multi_tensor_applier


def test_run_gives_the_script_its_arguments_folder_and_exit_status(site, monkeypatch):
    (site / "job").mkdir()
    (site / "job/beside_the_script.py").touch()
    script = site / "job/train.py"
    script.write_text(
        "import sys, amp_C, beside_the_script\n"
        "sys.exit((__name__, sys.argv, amp_C.multi_tensor_scale))"
    )
    command = [str(script), "--", "--help", "-x", "a b"]
    monkeypatch.setattr(sys, "argv", ["fused_wgrad", "run", *command])
    with pytest.raises(SystemExit) as exit:
        main()
    assert exit.value.code == ("__main__", command, _apex.multi_tensor_scale)


@pytest.mark.parametrize(("command", "message"), [([], "usage"), (["absent.py"], "absent.py")])
def test_run_says_when_there_is_no_script(monkeypatch, command, message):
    monkeypatch.setattr(sys, "argv", ["fused_wgrad", "run", *command])
    with pytest.raises(SystemExit, match=message):
        main()


def test_run_works_under_torchrun(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, pathlib, sys, amp_C\n"
        "pathlib.Path(sys.argv[2], os.environ['RANK']).write_text("
        "amp_C.multi_tensor_scale.__module__)"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*launcher, "-m", "fused_wgrad", "run", script, "--out", tmp_path],
        cwd=Path(fw.__file__).parents[1],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        check=True,
        timeout=180,
    )
    assert [(tmp_path / rank).read_text() for rank in "01"] == [_apex.__name__] * 2
