"""fp32 master weights round any torch optimizer, which still looks ordinary from outside."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch_internals
from .._build._extension import PLAIN_TYPES
from .._grads import _gradients, _wide
from .._kernels import _norm
from .._kernels._adamw import Scaling
from . import _checkpoint, _dcp, _loan, _moments, _tensors
from ._base import Base, Closure, evaluate, multiply
from ._loan import Gradients, Loan
from ._tensors import MASTER, MASTER_NAMES, is_16_bit, is_trained, local

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


class _NotFinite(Exception):
    """Ends a step from inside its closure."""


def _shared(name: str) -> Any:
    """The inner optimizer's attribute, which loading a state_dict replaces."""
    return property(
        lambda self: getattr(self._inner, name),
        lambda self, value: setattr(self._inner, name, value),
    )


class MasterWeights(Base):
    """Runs `optimizer` on fp32 copies of its 16-bit parameters, which it gives an fp32 `.grad`.

    From here on, step this one. `param_groups` and `state` keep the model's parameters, and the
    inner optimizer's own attributes and methods, such as `eval`, are passed on. A step unscales and
    clips the gradients in place. The arguments and attributes are those of `AdamW`.
    """

    param_groups, state, defaults = _shared("param_groups"), _shared("state"), _shared("defaults")

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        max_norm: float | None = None,
        loss_scale: float | str | None = None,
        shard_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer is a {type(optimizer).__name__}: expected a torch optimizer"
            )
        if isinstance(optimizer, Base) or _loan.is_wrapped(optimizer):
            raise ValueError("optimizer is already in a MasterWeights, or keeps masters itself")
        if isinstance(optimizer, torch.optim.LBFGS) and (loss_scale, shard_group) != (None, None):
            raise ValueError("MasterWeights round LBFGS takes neither loss_scale nor shard_group")
        self._configure(max_norm, loss_scale, shard_group)
        self._inner = optimizer
        self._check_groups(self.param_groups, self._all_parameters())
        _loan.check_reachable(optimizer)
        self._wrap()

    def _wrap(self) -> None:
        Optimizer.__setstate__(self, {})  # all of Optimizer.__init__ but the groups and the state
        inner = self._inner
        hooks = {e: _torch_internals.optimizer_hooks(inner, e) for e in _loan.STEP_HOOKS}
        _torch_internals.set_optimizer_hooks(self, hooks)
        inner.register_step_pre_hook(_loan.refuse_direct_call)
        inner.register_load_state_dict_pre_hook(_loan.refuse_direct_call)
        vars(inner)[_loan.AT_REST] = True
        # Each is the tensor in its parameter's state, and the one that the inner optimizer steps.
        # It stays the same object, since an optimizer inside that one may key its state by it.
        self._masters: dict[Tensor, Tensor] = {}
        self._layouts: dict[Tensor, object] = {}
        self._loan = Loan(self, inner, {})
        self._take_state()
        self._widen_state(self._all_parameters())
        self._register(self.param_groups)

    def _take_state(self) -> None:
        old, new = self.state, _dcp.State(self._create_state, self.state)
        for holder in (self._inner, *vars(self._inner).values()):
            if isinstance(holder, Optimizer) and holder.state is old:
                holder.state = new

    def _widen_state(self, parameters: list[Tensor]) -> None:
        """What the inner optimizer made for a weight, not for its master, has 16 bits."""
        for parameter in filter(is_16_bit, parameters):
            if _tensors.stored_master(state := self.state.get(parameter, {})) is None:
                for name, value in state.items():
                    if isinstance(value, Tensor) and value.dtype is parameter.dtype:
                        state[name] = value.float()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)
        self._accept_last_group()
        self._widen_state(self.param_groups[-1]["params"])

    def _check_groups(self, groups: list[dict[str, Any]], parameters: list[Tensor]) -> None:
        super()._check_groups(groups, parameters)
        # The others are stepped in their own memory, which they may share.
        _tensors.check_apart(p for p in parameters if is_16_bit(p) and is_trained(p))

    def _new_loan(self, masters: dict[Tensor, Tensor]) -> Loan:
        self._loan.close()  # a second interrupt may have cut that short
        self._loan = Loan(self, self._inner, masters)
        return self._loan

    def _prepare(self) -> tuple[list[Tensor], Loan]:
        """Gives each trained parameter state that suits it as it now is, and returns those."""
        self._loan.close()
        _dcp.write_back()
        parameters, state = self._all_parameters(), self.state
        _wide.widen(parameters)
        trained = [p for p in parameters if is_trained(p) or state.get(p)]
        changed = [p for p in trained if self._layouts.get(p) != _layout(p, state.get(p, {}))]
        if changed:
            self._check_groups([], parameters)
            _loan.check_reachable(self._inner)
            for gone in self._layouts.keys() - set(trained):
                del self._layouts[gone]
                self._masters.pop(gone, None)
            for parameter in changed:
                self._fit(parameter)
        masters = {p: master for p in trained if (master := self._masters.get(p)) is not None}
        return trained, self._new_loan(masters)

    @torch.no_grad()
    def _fit(self, parameter: Tensor) -> None:
        state, master = self.state.get(parameter, {}), None
        _tensors.check_shapes(state, MASTER_NAMES, parameter)
        _moments.to_32_bits(state, parameter)  # a distributed checkpoint may have loaded 8 in place
        if not is_16_bit(parameter):
            _tensors.merge_master(parameter, state)
            self._masters.pop(parameter, None)
        elif MASTER in state:
            master = _tensors.laid_out_like(state[MASTER], parameter, torch.float32)
        else:
            _tensors.refuse_capture(parameter)
            master = _tensors.whole_master(parameter, state)
        self._set_master(parameter, master)
        _move_state(state, parameter)
        self._layouts[parameter] = _layout(parameter, self.state.get(parameter, {}))

    def _set_master(self, parameter: Tensor, master: Tensor | None) -> None:
        if master is not None and master.is_floating_point() and is_16_bit(parameter):
            master = self._master_with(parameter, master)
        self._layouts[parameter] = None  # to be looked at before the next step
        super()._set_master(parameter, master)

    def _master_with(self, parameter: Tensor, value: Tensor) -> Tensor:
        """The parameter's master, now in `value`'s memory."""
        master = self._masters.get(parameter)
        if master is None or (master is not value and _tensors.is_dtensor(value)):
            master = self._masters[parameter] = nn.Parameter(value.detach(), requires_grad=False)
        elif master is not value:
            master.data = value
        for name, mark in vars(parameter).items():  # optimizers look for these
            if name != "main_grad" and not name.startswith("_fused_wgrad"):
                vars(master).setdefault(name, mark)
        return master

    def _gradients(self, trained: list[Tensor]) -> Gradients:
        """In the dtype and the layout of the tensors that are stepped."""
        pairs = []
        for parameter in trained:
            if (gradient := _gradients.whole_gradient(parameter)) is not None:
                like = self._masters.get(parameter, parameter)
                gradient = _tensors.laid_out_like(gradient, like, like.dtype)
            pairs.append((parameter, gradient))
        return pairs

    def _clip(self, gradients: Gradients) -> tuple[list[Tensor], Scaling]:
        """Unscales and clips them in place."""
        shards = _torch_internals.local_shards([g for _, g in gradients if g is not None])
        scaling = self._measure(self._all_parameters(), bool(shards))
        if scaling.inv_scale is not None:
            multiply(shards, scaling.factor())
        elif scaling.norm is not None:  # this moves no data unless it has to clip
            _norm.clip_(shards, scaling.norm, scaling.max_norm)
        return shards, scaling

    @_torch_internals.never_compiled
    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        if closure is not None and self._passes_closure_on():
            return self._step_with_closure(closure)
        loss = evaluate(closure)
        trained, loan = self._prepare()
        shards, scaling = self._clip(gradients := self._gradients(trained))
        try:
            if self._should_step(scaling.is_skipped(), shards):
                loan.run(self._inner.step, gradients)
        except BaseException:
            if (factor := scaling.factor()) is not None:  # so that the step can be tried again
                multiply(shards, torch.where(factor > 0, factor.reciprocal(), 1))
            raise
        if self._scale is not None:
            self._scale.update(scaling)
        return loss

    def _should_step(self, is_skipped: Tensor | None, gradients: list[Tensor]) -> bool:
        """Where it can, it leaves the choice to the GPU, and so does not wait for the norm."""
        vars(self._inner).pop("found_inf", None)
        if is_skipped is None:
            return True
        if type(self._inner) in _ADAMS and all(group["fused"] for group in self.param_groups):
            vars(self._inner)["found_inf"] = is_skipped.float()
            return True
        if not _gradients.is_captured(is_skipped):
            return not is_skipped
        if self._scale is not None:
            raise RuntimeError("a captured step with a loss_scale needs Adam or AdamW, fused=True")
        for gradient in gradients:  # a graph cannot branch, but this keeps the weights finite
            gradient.masked_fill_(is_skipped, 0)
        return True

    def _passes_closure_on(self) -> bool:
        """Otherwise it is evaluated first, so that the norm can decide on the whole step."""
        if self._scale is not None or self._shard_group is not None:
            return False
        is_torchs = type(self._inner).__module__.startswith("torch.")
        may_reevaluate = self._max_norm is None and not is_torchs and _closure_of(self._inner)
        return bool(may_reevaluate) or _needs_closure(self._inner)

    def _step_with_closure(self, closure: Closure) -> Any:
        trained, loan = self._prepare()

        @torch.no_grad()
        def on_weights() -> Any:
            loan.close()
            loss = evaluate(closure)
            if self._clip(gradients := self._gradients(trained))[1].is_skipped():
                raise _NotFinite(loss)
            loan.open(gradients)
            return loss

        try:
            return loan.run(lambda: self._inner.step(closure=on_weights), self._gradients(trained))
        except _NotFinite as error:
            return error.args[0]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._loan.close()
        super().zero_grad(set_to_none)

    def __getattr__(self, name: str) -> Any:
        """The inner optimizer's own attributes. Its methods run on the masters."""
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = getattr(self._inner, name)
        return self._on_masters(found) if inspect.ismethod(found) else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._inner, name, value)

    def _on_masters(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def on_masters(*arguments: Any, **keywords: Any) -> Any:
            with torch.no_grad():
                trained, loan = self._prepare()
                gradients = self._gradients(trained)
            return loan.run(lambda: method(*arguments, **keywords), gradients)

        return on_masters

    def _kind(self) -> type:
        return type(self._inner)

    def _create_state(self) -> None:
        """As torch.distributed.checkpoint does for others: by a step on zeros, at a rate of 0."""
        trained, loan = self._prepare()
        is_new = not any(self.state.get(p, {}).keys() - {MASTER} for p in trained)
        if not is_new or _needs_closure(self._inner):
            return
        zeros: Gradients = [(p, torch.zeros_like(self._masters.get(p, p))) for p in trained]
        rates = [(group, group["lr"]) for group in self.param_groups if group.get("lr") is not None]
        try:
            for group, rate in rates:
                group["lr"] = rate * 0
            loan.run(self._inner.step, zeros, syncs=False)  # the weights may be yet to load
        finally:
            for group, rate in rates:
                group["lr"] = rate
        if self._kind() in _ADAMS:  # then that step left no trace
            for parameter in trained:
                for name, value in self.state[parameter].items():
                    if name != MASTER:
                        value.zero_()

    def _plain_state_dict(self) -> dict[str, Any]:
        plain = self._new_loan(dict(self._masters)).run(self._inner.state_dict, None, syncs=False)
        state, keys = dict(plain["state"]), _checkpoint.keys_of(plain["param_groups"])
        for key, parameter in zip(keys, self._all_parameters(), strict=False):
            if (master := _tensors.stored_master(self.state.get(parameter, {}))) is not None:
                state[key] = dict(state.get(key, {}))
                _tensors.store_master(state[key], master.detach())
        return plain | {"state": state}

    def _load(self, saved: _checkpoint.Saved, own: set[int]) -> None:
        """With masters in the groups, since torch casts the state to their dtype."""
        self._loan.close()
        parameters, state, groups = self._all_parameters(), self.state, self.param_groups
        for parameter in filter(is_16_bit, map(parameters.__getitem__, saved.states)):
            if parameter not in self._masters:
                self._master_with(parameter, _tensors.whole_master(parameter, {}))
        for position, given in saved.states.items():
            _moments.to_32_bits(given, parameters[position])
        for group, given in zip(groups, saved.plain["param_groups"], strict=True):
            # Our AdamW saves no `fused`, say.
            given.update({k: v for k, v in group.items() if k in self.defaults and k not in given})

        def load() -> None:
            try:
                self._inner.load_state_dict(saved.plain)
            except BaseException:
                self.state, self.param_groups = state, groups
                raise

        self._new_loan(dict(self._masters)).run(load, None, syncs=False)
        self._take_state()
        for position, given in saved.states.items():
            _move_state(loaded := self.state.get(parameters[position], {}), parameters[position])
            for name in loaded.keys() & given.keys():
                loaded[name] = _tensors.owned(loaded[name], given[name], own)

    def __getstate__(self) -> dict[str, Any]:
        """The masters travel apart: Adam cannot unpickle an entry that has nothing else."""
        _dcp.write_back()
        inner, masters = object.__new__(type(self._inner)), {}
        vars(inner).update(vars(self._inner), state=defaultdict(dict, self.state))
        for parameter in self._all_parameters():
            if (entry := self.state.get(parameter)) and entry.keys() <= {*MASTER_NAMES}:
                masters[parameter] = entry
                del inner.state[parameter]
        return {"_inner": inner, "_entries": masters} | self._settings()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.state.update(vars(self).pop("_entries", {}))
        self._wrap()


def _closure_of(optimizer: Optimizer) -> inspect.Parameter | None:
    return inspect.signature(type(optimizer).step).parameters.get("closure")


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = _closure_of(optimizer)
    is_required = closure is not None and closure.default is closure.empty
    return is_required or isinstance(optimizer, torch.optim.LBFGS)


def _layout(parameter: Tensor, state: dict[str, Any]) -> object:
    """It changes when the parameter is moved, cast or laid out anew, or gets another master."""
    weight = local(parameter)
    master = id(_tensors.stored_master(state))
    return (
        weight.device,
        weight.dtype,
        weight.shape,
        weight.stride(),
        master,
        _moments.is_coded(state),
    )


def _move_state(state: dict[str, Any], parameter: Tensor) -> None:
    """Makes the inner optimizer's tensors follow their parameter. The dtypes are its own affair."""
    device = local(parameter).device
    for name, value in state.items():
        if isinstance(value, Tensor) and value.dim() > 0 and name not in ("step", *MASTER_NAMES):
            if value.shape == parameter.shape and type(local(value)) in PLAIN_TYPES:
                state[name] = _tensors.laid_out_like(value, parameter, value.dtype)
            elif local(value).device != device:
                state[name] = value.to(device)
