"""The places in which released pickles look for our classes and functions."""

import sys

from . import _torch_internals
from ._engines import _ddp_buckets, _internals
from ._grads import _wide
from ._kernels import _norm
from ._layers import _grouped_linear, _linear

for _module in (_norm, _grouped_linear, _linear):
    sys.modules[f"{__package__}.{_module.__name__.rpartition('.')[2]}"] = _module
sys.modules[f"{__package__}._grads._ddp_buckets"] = _ddp_buckets


def _after_load(*_: object) -> None:
    """A hook on released models. Their trackers now do its work."""


vars(_wide).update(_Keeper=_wide.ParameterTracker, _after_load=_after_load)
vars(_torch_internals).update(_Hooked=_internals.HookedMethod)

# New pickles name the public classes.
for _public in (_norm.Norms, _grouped_linear.GroupedLinear, _linear.Linear):
    _public.__module__ = __package__
