"""The modules in which released pickles look for our classes."""

import sys

from ._kernels import _norm
from ._layers import _grouped_linear, _linear

for _module in (_norm, _grouped_linear, _linear):
    sys.modules[f"{__package__}.{_module.__name__.rpartition('.')[2]}"] = _module

# New pickles name the public classes.
for _public in (_norm.Norms, _grouped_linear.GroupedLinear, _linear.Linear):
    _public.__module__ = __package__
