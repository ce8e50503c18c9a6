"""fp32 master weights in `param_groups`, stepped on `main_grad`."""

import dataclasses
import functools
import sys
import warnings
from collections import defaultdict
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch_internals
from .._grads import _gradients, _wide
from .._grads._data_parallel import Averager
from .._kernels import _masters
from . import _checkpoint, _reading, _tensors
from ._loss_scale import LossScale
from ._masters import Master, fit_state
from ._wrapper import Wrapper, check_apart, is_trained, refuse_inner_step

FORMAT_VERSION = 1

_STATE_DICT_HOOKS = (
    "state_dict_pre",
    "state_dict_post",
    "load_state_dict_pre",
    "load_state_dict_post",
)
_CLIPPING_TRAINERS = ("accelerate", "lightning", "pytorch_lightning", "lightning_fabric")


class MixedPrecisionOptimizer(Wrapper):
    """Runs `optimizer` on fp32 copies of its parameters, with gradients accumulated in fp32.

    It attaches a `main_grad` to each parameter, and takes `optimizer` over: from here on, step and
    zero this one. A parameter that got no gradient is not stepped. Trainers see neither these
    gradients nor these weights: give them `AdamW` or `MasterWeights`.

    Args:
        max_norm: clip the gradients to this L2 norm before each step.
        loss_scale: a number or `"dynamic"`. Call `scale(loss).backward()`; a step whose gradients
            overflowed is skipped.
        data_parallel_group: average the gradients over its ranks, which must start from the same
            weights. This takes the place of DistributedDataParallel.

    Attributes:
        grad_norm: the last step's norm, averaged and unscaled but not clipped. It is measured only
            with `max_norm` (which may be infinite) or `loss_scale`, and is None otherwise.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        max_norm: float | None = None,
        loss_scale: float | str | None = None,
        data_parallel_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self._configure(max_norm, loss_scale, None)
        shares = loss_scale is not None or data_parallel_group is not None
        self._check_and_hold(optimizer, "loss_scale or data_parallel_group" if shares else None)
        self._averager = None
        if data_parallel_group is not None and data_parallel_group.size() > 1:
            self._averager = Averager(data_parallel_group)
        self._parameters: list[Tensor] = []
        self._values: list[Tensor] = []  # what stands for each in the groups
        self._kinds: list[tuple[object, ...]] = []
        self._trained: dict[int, Master] = {}  # those given a main_grad, by their index
        self._warnings: set[str] = set()
        self._adopt(optimizer.param_groups)
        self._take_over(shared_hooks=_STATE_DICT_HOOKS)
        vars(optimizer)["zero_grad"] = functools.partial(_zero_grad, self._parameters)
        self._warn_if_misread()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(dict(param_group))
        try:
            added = self.param_groups[-1]["params"]
            if not set(added).isdisjoint(self._parameters):
                raise ValueError("some parameters appear in more than one parameter group")
            check_apart(self._parameters + added)
            self._adopt(self.param_groups[-1:])
        except Exception:
            self.param_groups.pop()
            raise

    def _all_parameters(self) -> list[Tensor]:
        return self._parameters

    @torch.no_grad()
    def _adopt(self, groups: list[dict[str, Any]]) -> None:
        given = [parameter for group in groups for parameter in group["params"]]
        _attach([parameter for parameter in given if parameter.requires_grad])
        # Until a step finds it unfrozen, such a layer accumulates in .grad.
        _wide.widen(parameter for parameter in given if not parameter.requires_grad)
        for group in groups:
            for index, parameter in enumerate(group["params"]):
                group["params"][index] = value = parameter.detach()
                self._parameters.append(parameter)
                self._values.append(value)
                self._kinds.append(_kind_of(parameter))
                if parameter in self.state:
                    self.state[value] = self.state.pop(parameter)
        if self._scale is not None and self._parameters:
            self._scale.move_to(self._parameters[0].device)
        self._enlist()

    def _enlist(self) -> None:
        """Takes on the trained parameters that are new, or newly unfrozen."""
        new = {
            index: parameter
            for index, parameter in enumerate(self._parameters)
            if index not in self._trained and is_trained(parameter)
        }
        if self._averager is not None:  # every rank must average the same ones
            new = {index: new[index] for index in new if new[index].requires_grad}
        if not new:
            return
        check_apart(self._parameters)
        frozen_again = [parameter for parameter in new.values() if not parameter.requires_grad]
        try:
            for parameter in frozen_again:
                parameter.requires_grad_(True)
            _attach(list(new.values()))
        finally:
            for parameter in frozen_again:
                parameter.requires_grad_(False)
        for index, parameter in new.items():
            if self._values[index].dtype is parameter.dtype:  # or else a checkpoint has given it
                self._values[index].data = parameter.detach()
            self._follow(index)
            _gradients.watch(parameter).averager = None  # an earlier optimizer's
            if self._averager is not None:
                self._averager.add(parameter)

    def _follow(self, index: int) -> None:
        """Lays a master and its state out as the parameter now is."""
        parameter, value = self._parameters[index], self._values[index]
        if _tensors.is_narrow(parameter):
            value.data = _tensors.laid_out_like(value, parameter, torch.float32)
        else:
            value.data = parameter.detach()
        fit_state(self.state.get(value, {}), parameter)
        self._trained[index] = Master(parameter, value)

    def _masters(self) -> list[Master]:
        for parameter, kind in zip(self._parameters, self._kinds, strict=True):
            if _kind_of(parameter) != kind:
                raise RuntimeError(
                    f"a parameter was {kind} when the optimizer was built, and is now "
                    f"{_kind_of(parameter)}. Cast and move the model first, and build the "
                    "optimizer after."
                )
        self._enlist()
        for index, master in self._trained.items():
            if master.has_moved():
                self._follow(index)
        return list(self._trained.values())

    def master(self, parameter: Tensor) -> Tensor:
        """A copy of `parameter` in fp32, with the bits that its own dtype has no room for."""
        for index, known in enumerate(self._parameters):
            if known is parameter:
                return _tensors.whole_value(self._current(index), {})
        raise ValueError("parameter is not one of this optimizer's")

    @torch.no_grad()
    def _current(self, index: int) -> Tensor:
        """The master that a step would start from. Changes nothing."""
        parameter, value = self._parameters[index], self._values[index]
        if value.dtype is parameter.dtype:
            return parameter
        master = self._trained.get(index)
        if master is None or master.copy is None or master.has_moved():
            current = _masters.join(parameter.to(value.device), value)
        else:
            _masters.refresh([dataclasses.replace(master.copy, master=(current := value.clone()))])
        return value if not _tensors.is_captured(value) and torch.equal(current, value) else current

    def _gradients(self, masters: list[Master]) -> list[Tensor | None]:
        self._warn_if_misread()
        if self._averager is not None and masters:
            self._averager.average()  # even if a norm had it done: not every write is seen
        return _reading.gradients_of([master.parameter for master in masters], self._averager)

    def _hand_over_gradients(self, masters: list[Master]) -> Any:
        handed = super()._hand_over_gradients(masters)
        if self._averager is not None:
            self._averager.is_current = False
        return handed

    def _check_scale_was_applied(self, scale: LossScale, has_gradients: bool) -> None:
        """Only until it has been. A program may also multiply by a static scale's own number."""
        scale.is_trusted |= scale.was_applied
        if self._averager is not None:  # this rank may have had no data
            has_gradients = any(
                _gradients.watch(m.parameter).written for m in self._trained.values()
            )
        if scale.is_dynamic:
            super()._check_scale_was_applied(scale, has_gradients)
        elif has_gradients and not scale.is_trusted:
            self._warn_once(
                "MixedPrecisionOptimizer divides the gradients by its loss_scale, but "
                "optimizer.scale(loss) was never called."
            )

    def _step_inner(self, masters: list[Master], *arguments: Any, **keywords: Any) -> Any:
        """Hooks on the inner optimizer see the masters' gradients, and may edit either weight."""
        inner, arguments = self._inner, (self._inner, *arguments)
        for hook in list(_torch_internals.optimizer_hooks(inner, "step_pre").values()):
            if hook is not refuse_inner_step:
                arguments, keywords = hook(inner, arguments, keywords) or (arguments, keywords)
        loss = super()._step_inner(masters, *arguments[1:], **keywords)
        if hooks := list(_torch_internals.optimizer_hooks(inner, "step_post").values()):
            for hook in hooks:
                hook(inner, arguments, keywords)
            self._enter(masters)
            self._leave(masters)
        return loss

    def _warn_if_misread(self) -> None:
        trainers = [name for name in _CLIPPING_TRAINERS if name in sys.modules]
        if "torch.distributed.pipelining" in sys.modules:
            reason = "a pipeline stage does not divide them by the number of micro-batches"
        elif trainers and self.max_norm is None:
            reason = f"{trainers[0]} does not clip them"
        else:
            return
        self._warn_once(
            f"MixedPrecisionOptimizer keeps gradients in main_grad, so {reason}. Use "
            "fused_wgrad.AdamW or fused_wgrad.MasterWeights, which keep them in .grad.",
            topic="misread",
        )

    def _warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic := topic or message) not in self._warnings:
            self._warnings.add(topic)
            warnings.warn(message, stacklevel=4)

    def zero_grad(self, set_to_none: bool = True, *, lazy: bool = False) -> None:
        """Zeroes every `main_grad`; the buffers stay.

        Args:
            set_to_none: if False, parameters that had a gradient are stepped on the zeros.
            lazy: skip the zeroing, and have the next backward pass overwrite instead. Until then
                each `main_grad` holds old values, so your own code must not read or write it.
        """
        _zero_grad(self._parameters, set_to_none, lazy)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with `format_version`, `master_weights` and `loss_scale` added."""
        copies = [i for i, value in enumerate(self._values) if value.dtype is not self._kinds[i][0]]
        return {
            **self._inner.state_dict(),
            "format_version": FORMAT_VERSION,
            "master_weights": {index: self._current(index) for index in copies},
            "loss_scale": None if self._scale is None else self._scale.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Leaves the model's weights alone: load those too, before or after."""
        if (version := state_dict.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"the state_dict has format_version {version!r}: expected {FORMAT_VERSION}. Format "
                "2 is for AdamW and MasterWeights; a plain torch optimizer's state is loaded into "
                "that optimizer, before it is wrapped."
            )
        self._load_checked(state_dict)

    def _kind(self) -> type:
        """A hook may yet turn the state into the inner optimizer's."""
        is_hooked = _torch_internals.optimizer_hooks(self._inner, "load_state_dict_pre")
        return Optimizer if is_hooked else super()._kind()

    def _load(self, saved: _checkpoint.Saved) -> None:
        copies = [i for i in saved.masters if _tensors.is_narrow(self._parameters[i])]
        for index in copies:
            self._values[index].data = self._values[index].float()
        self._load_inner(saved)
        for index in copies:
            self._values[index].copy_(saved.masters[index])
            if index in self._trained:
                self._follow(index)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a MixedPrecisionOptimizer cannot be copied or pickled, since a copy would not be tied "
            "to any model. Save its state_dict()."
        )


def _kind_of(parameter: Tensor) -> tuple[torch.dtype, torch.device, torch.Size]:
    return parameter.dtype, parameter.device, parameter.shape


def _attach(parameters: list[Tensor]) -> None:
    """Keeps what `attach_main_grads` gave already, since the caller may hold that buffer."""
    by_device = defaultdict(list)
    for parameter in parameters:
        watch, main_grad = _gradients.find_watch(parameter), _gradients.main_grad_of(parameter)
        if not (watch and watch.folds and main_grad is not None) or (
            (main_grad.device, main_grad.stride()) != (parameter.device, parameter.stride())
        ):
            by_device[parameter.device].append(parameter)
    for alike in by_device.values():
        _gradients.attach_main_grads(alike)


def _zero_grad(parameters: list[Tensor], set_to_none: bool = True, lazy: bool = False) -> None:
    for parameter in parameters:
        parameter.grad = None
    _gradients.clear(parameters, set_to_none, lazy)
