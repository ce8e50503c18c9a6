"""fp32 master weights round any torch optimizer, which still looks ordinary from outside."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._grads import _gradients, _wide
from .._norms import _sharding
from . import _checkpoint, _tensors
from ._base import State
from ._masters import Master, fit_state
from ._tensors import MASTER, REMAINDER
from ._wrapper import Wrapper, check_apart, is_trained


class MasterWeights(Wrapper):
    """Runs `optimizer` on fp32 copies of its 16-bit parameters, which it gives an fp32 `.grad`.

    From here on, step this one. `param_groups` and `state` keep the model's parameters, and the
    inner optimizer's own methods, such as `eval`, are passed on. A step unscales and clips the
    gradients in place. The arguments and attributes are those of `AdamW`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        max_norm: float | None = None,
        loss_scale: float | str | None = None,
        shard_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self._configure(max_norm, loss_scale, shard_group)
        self._wrap(optimizer)

    def _wrap(self, optimizer: Optimizer) -> None:
        shares = self._scale is not None or self._shard_group is not None
        self._check_and_hold(optimizer, "loss_scale or shard_group" if shares else None)
        _sharding.check_shard_group(self._all_parameters(), self._shard_group)
        self._known: dict[Tensor, tuple[Master, Tensor | None]] = {}  # with its entry in the state
        self._take_over(shared_hooks=("step_pre", "step_post"))
        self.state = State(self, self.state)
        self._take_on()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)
        try:
            if len(set(added := self.param_groups[-1]["params"])) < len(added):
                raise ValueError("param_group lists a parameter twice: expected each once")
            check_apart(self._all_parameters())
        except Exception:
            self.param_groups.pop()
            raise
        self._take_on()

    def _masters(self) -> list[Master]:
        parameters = self._all_parameters()
        _wide.widen(parameters)
        known, is_checked = {}, False
        for parameter in parameters:
            master, kept = self._known.get(parameter, (None, None))
            state = self.state.get(parameter, {})
            if master is None or master.has_moved() or state.get(MASTER) is not kept:
                if not (state or is_trained(parameter) or hasattr(parameter, "main_grad")):
                    continue
                if not is_checked:
                    check_apart(parameters)
                    is_checked = True
                master, kept = self._new_master(parameter)
            known[parameter] = master, kept
        self._known = known
        return [master for master, _ in known.values()]

    def _new_master(self, parameter: Tensor) -> tuple[Master, Tensor | None]:
        state, kept = self.state.get(parameter, {}), None
        _tensors.check_shapes(state, (MASTER, REMAINDER), parameter)
        if _tensors.is_narrow(parameter):
            if MASTER in state:
                kept = _tensors.laid_out_like(state[MASTER], parameter, torch.float32)
            else:
                _tensors.refuse_capture(parameter)
                kept = _tensors.whole_value(parameter, state)
        state.pop(MASTER, None)
        state.pop(REMAINDER, None)
        fit_state(state, parameter)
        if kept is not None:
            self.state[parameter][MASTER] = kept
        return Master(parameter, _stand_in(parameter, parameter if kept is None else kept)), kept

    def _gradients(self, masters: list[Master]) -> list[Tensor | None]:
        return [_gradients.whole_gradient(master.parameter) for master in masters]

    def _lend(self, masters: list[Master]) -> None:
        self._swap({master.parameter: master.value for master in masters})
        for master in masters:
            # An optimizer starts a parameter's state if it finds none.
            if (state := self.state.get(master.value)) is not None:
                state.pop(MASTER, None)
                if not state:
                    del self.state[master.value]

    def _take_back(self, masters: list[Master]) -> None:
        self._swap({master.value: master.parameter for master in masters})
        for master in masters:
            if master.copy:
                self.state[master.parameter][MASTER] = self._known[master.parameter][1]

    def _swap(self, replacements: dict[Tensor, Tensor]) -> None:
        """In place, since LBFGS keeps its group's list."""
        for group in self.param_groups:
            group["params"][:] = [replacements.get(old, old) for old in group["params"]]
        state = self.state
        for old, new in replacements.items():
            if (entry := state.pop(old, None)) is not None:
                state[new] = entry

    def _create_state(self) -> None:
        """As torch.distributed.checkpoint does for others: by a step on zeros, at a rate of 0."""
        masters = self._masters()
        is_new = not any(self.state[master.parameter].keys() - {MASTER} for master in masters)
        if not is_new or self._reevaluates:
            return
        rates = [(group, group["lr"]) for group in self.param_groups if "lr" in group]
        try:
            for group, rate in rates:
                group["lr"] = rate * 0
            for master in masters:
                master.value.grad = torch.zeros_like(master.value)
            self._step_inner(masters)
        finally:
            for group, rate in rates:
                group["lr"] = rate
            for master in masters:
                master.value.grad = None
        if self._kind() in (torch.optim.Adam, torch.optim.AdamW):  # then that step left no trace
            for master in masters:
                for name, value in self.state[master.parameter].items():
                    if name != MASTER:
                        value.zero_()

    def _plain_state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def _load(self, saved: _checkpoint.Saved) -> None:
        live = {id(kept) for _, kept in self._known.values()}
        stand_ins, loaded = {}, {}
        for position, parameter in enumerate(self._all_parameters()):
            if not _tensors.is_narrow(parameter):
                continue
            master = saved.masters.get(position)
            if master is not None and master.is_floating_point():
                given = {MASTER: master}
                fitted = {MASTER: _tensors.laid_out_like(master, parameter, torch.float32)}
                loaded[parameter] = _tensors.owned(fitted, given, live)
                stand_ins[parameter] = loaded[parameter][MASTER]
                continue
            if master is not None:  # it waits for the weight, which may be loaded later
                loaded[parameter] = {
                    REMAINDER: _tensors.copied_like(master, parameter, torch.int16)
                }
            if position in saved.states:
                stand_ins[parameter] = _tensors.whole_value(parameter, {})
        for group, given in zip(self.param_groups, saved.plain["param_groups"], strict=True):
            # Our AdamW saves no `fused`, say.
            given.update({k: v for k, v in group.items() if k in self.defaults and k not in given})
        self._swap(stand_ins)
        try:
            self._load_inner(saved)
        finally:
            self._swap({value: parameter for parameter, value in stand_ins.items()})
        self.state, self._known = State(self, self.state), {}
        for parameter, entries in loaded.items():
            self.state[parameter].update(entries)

    def __getstate__(self) -> dict[str, Any]:
        return {"_inner": self._inner} | self._settings()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self._inner).pop("_fused_wgrad_wrapped", None)
        self._wrap(self._inner)


def _stand_in(parameter: Tensor, value: Tensor) -> Tensor:
    """`value`'s memory, with the marks that optimizers look for on a parameter."""
    stand_in = nn.Parameter(value.detach())
    vars(stand_in).update(vars(parameter))
    vars(stand_in).pop("main_grad", None)
    return stand_in
