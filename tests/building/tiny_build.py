"""A one-file extension, and a compiler that counts its runs, for testing the build around them.

`python tiny_build.py FOLDER N` builds and loads it in N processes at once.
"""

import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from fused_wgrad._build import _compile, _extension

SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", "tiny"};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
"""

COMPILER = """#!/bin/sh
here=$(dirname "$0")
echo run >> "$here/runs"
while [ -e "$here/stall" ]; do sleep 0.1; done
exec c++ -fPIC "$@"
"""


def lay_out(folder):
    (folder / "csrc" / "torch").mkdir(parents=True)
    (folder / "csrc" / "torch" / "bindings.cpp").write_text(SOURCE)
    (folder / "compiler").write_text(COMPILER)
    (folder / "compiler").chmod(0o755)
    (folder / "runs").touch()


def use(folder, patch=setattr):
    toolchain = SimpleNamespace(
        command=lambda *_: [str(folder / "compiler")], libraries=list, has_sm90=lambda _: False
    )
    patch(_compile, "CSRC", folder / "csrc")
    patch(_compile, "find_toolchain", lambda _: toolchain)


def compilations(folder):
    return len((folder / "runs").read_text().splitlines())


def build_and_load(folder, barrier):
    barrier.wait()
    assert _extension.import_binary(_compile.build(["8.0"])).__doc__ == "tiny"
    (folder / f"loaded.{os.getpid()}").touch()


def main(folder, count):
    use(folder)
    fork = multiprocessing.get_context("fork")  # imports torch once
    arguments = (folder, fork.Barrier(count))
    processes = [fork.Process(target=build_and_load, args=arguments) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
