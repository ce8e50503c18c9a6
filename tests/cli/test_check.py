"""`python -m fused_wgrad check`."""

import sys

import pytest
import torch

from fused_wgrad._cli import _main, _self_test


def test_every_check_passes(device, capsys):
    assert _self_test.run(device), capsys.readouterr().out


@pytest.mark.parametrize("wrong", [1.001, torch.nan])
def test_a_wrong_result_or_an_error_fails_its_own_row(monkeypatch, capsys, wrong):
    one = torch.ones(1)
    cases = {
        "wrong": lambda _: [(one, one), (one * wrong, one)],
        "raises": lambda _: 1 / 0,
        "right": lambda _: [(one, one)],
    }
    monkeypatch.setattr(_self_test, "cases", lambda _: cases.items())
    assert not _self_test.run("cpu")
    rows = [row.split()[:2] for row in capsys.readouterr().out.splitlines()[:3]]
    assert rows == [["wrong", "FAIL"], ["raises", "FAIL"], ["right", "pass"]]


def test_with_no_gpu_the_command_fails_and_says_why(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["fused_wgrad", "check"])
    with pytest.raises(SystemExit, match="sees no GPU"):
        _main.main()
