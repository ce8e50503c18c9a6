# Each target sets up what it needs. If $(PYTHON) has it all, nothing is installed or downloaded.
# Otherwise the rest goes into .venv, which also sees $(PYTHON)'s packages.
#
#   make test ARGS="-k norm -x"     ARGS goes to the program that the target runs

PYTHON ?= python3
SANITIZER ?= compute-sanitizer
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

LINTERS := ruff==0.17.8 mypy==2.5.0 clang-format==23.1.5
CXX_FILES = $(shell find csrc examples benchmarks tests -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' -o -name '*.h')

# Sets the shell's $python to an interpreter that has torch, ninja and the packages named.
with = python=$$($(PYTHON) scripts/environment.py $(1)) &&

# A kernel's mangled name holds its namespace. Torch's and cuBLAS's kernels are not ours to check.
kernels = --kernel-name kns=fused_wgrad
marks = sanitize

.PHONY: test demo bench lint sanitize memcheck racecheck racecheck-fp8 synccheck
.NOTPARALLEL:

test:
	@$(call with,pytest) "$$python" -m pytest $(ARGS)

demo:
	@$(call with) "$$python" examples/demo.py $(ARGS)

bench:
	@$(call with,matplotlib) "$$python" -m benchmarks $(ARGS)

lint:
	@$(call with,$(LINTERS)) "$$python" -m ruff check . && "$$python" -m ruff format --check . && \
	"$$python" -m mypy && \
	"$$python" -c 'import clang_format; clang_format.clang_format()' --dry-run -Werror $(CXX_FILES)

sanitize: memcheck racecheck racecheck-fp8 synccheck

# Torch's cache would hide an overrun inside one of its large blocks.
memcheck: export PYTORCH_NO_CUDA_MEMORY_CACHING = 1

# racecheck crashes if its filter leaves out an FP8 GEMM of cuBLAS, even torch's own.
racecheck: marks = sanitize and not fp8_gemm
racecheck-fp8: marks = fp8_gemm
racecheck-fp8: kernels =

# The first call compiles outside the sanitizer, and fails where the tests would all be skipped.
memcheck racecheck racecheck-fp8 synccheck:
	@$(call with,pytest) "$$python" -c 'import fused_wgrad as fw, torch; fw.l2_norm([torch.ones(1).cuda()])' && \
	$(SANITIZER) --tool $(@:-fp8=) --error-exitcode 1 $(kernels) \
	"$$python" -m pytest -q -m "gpu and $(marks)" $(ARGS)
