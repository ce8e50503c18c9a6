"""What happens when the GEMM library has no algorithm, refuses, or is wrong."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.build_library import build_library

HERE = Path(__file__).parent


@pytest.mark.gpu
def test_the_cases_pass_with_the_faulty_library_preloaded(tmp_path):
    library = build_library(HERE / "faulty_library.cpp", tmp_path)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", HERE / "faulty_library_cases.py"],
        env=os.environ | {"LD_PRELOAD": str(library)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
