"""Loads the binary in an installed wheel, which must serve all of TORCH_CUDA_ARCH_LIST."""

from fused_wgrad._build import _autograd, _compile, _extension, _toolchain

binary = _compile.find_binary(_toolchain.target_architectures())
assert binary is not None and binary.parent == _compile.PREBUILT, f"the wheel's binary is {binary}"
autograd = _compile.find_autograd_binary()
assert autograd is not None and autograd.parent == _compile.PREBUILT, f"the other is {autograd}"
assert _autograd.load() is not None
assert _extension.load().plan_count() == 0
print(f"imported {binary.name}")
