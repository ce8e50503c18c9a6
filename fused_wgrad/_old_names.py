"""The modules in which released pickles look for our classes."""

import sys

from ._kernels import _norm
from ._layers import _grouped_linear, _linear

for _module in (_norm, _grouped_linear, _linear):
    sys.modules[f"{__package__}.{_module.__name__.rpartition('.')[2]}"] = _module
