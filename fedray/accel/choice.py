"""Each model gets the fastest form that is known to be right for it: stacked, one client at a time, or plain."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from fedray.accel import kernels
from fedray.accel.kernels import convolution
from fedray.accel.trial import Trial
from fedray.base.layout import Layout
from fedray.models.tensors import hooks_of
from fedray.training.facts import STACK_LIMITS, Acceleration, ModelFacts
from fedray.training.feed import Feed
from fedray.training.inspection import BuiltModel
from fedray.training.network import Network


@dataclass(frozen=True)
class Demands:
    """The choice depends on these facts of a run's settings, and on no others."""

    batch_size: int
    mixed: bool
    replay: bool
    weight_decay: bool
    own_methods: bool
    """Users' own methods get their vectors in PyTorch's order, and may move any entry."""
    keeps_layout: bool
    """A run that is resumed has checkpoints in its layout."""


def load_kernels(device: torch.device) -> None:
    if device.type == "cpu" and kernels.can_run():
        convolution.fold(torch.zeros(1, 1, 1, 1))


def with_fastest_form(model: BuiltModel, facts: ModelFacts, feed: Feed, demands: Demands) -> ModelFacts:
    """Add the form to the facts of the plain trainer, and say why no faster one runs."""
    if facts.unused and demands.weight_decay:
        return replace(facts, reason=f"weight decay must pass over {facts.unused[0]}, which gets no gradient")
    network = model.network(facts)
    if reason := _obstacle(network):
        return replace(facts, reason=reason)

    trial = Trial(network, feed, demands.batch_size)
    form = trial.form(demands.mixed)
    reason = _obstacle_to_stacking(network, form.storage) or trial.disagreement(replace(form, stacks=True))
    if not reason:
        form = replace(form, stacks=True)
    elif reason_alone := trial.disagreement(form):
        return replace(facts, reason=reason_alone)
    form = replace(form, replays=demands.replay and trial.replays_exactly(form))
    return _laid_out(facts, form, network, demands, reason)


def _laid_out(facts: ModelFacts, form: Acceleration, network: Network, demands: Demands, reason: str) -> ModelFacts:
    """Let the vectors travel in the accelerator's own order wherever nothing could tell the difference."""
    storage = replace(form.storage, keeps_idle=demands.weight_decay or demands.own_methods)
    layout = facts.layout
    if demands.keeps_layout:
        if layout.size < layout.trainable:  # Its vectors lack idle taps, so those must still be idle.
            if layout.parameters != storage.parameters:
                return replace(facts, reason="the model's layers are used in another way than when the run began")
            storage = layout
    elif not demands.own_methods:
        # Code of the user's own might, in some rare step, show a layer an image on which its idle taps count.
        loses_entries = storage.size < storage.trainable and network.state.outside.has_own_code
        layout = layout if loses_entries else storage
    return replace(facts, layout=layout, acceleration=replace(form, storage=storage), reason=reason)


def _obstacle(network: Network) -> str:
    """Say what rules the accelerator out before anything is run."""
    layers = list(network.module.modules())
    everywhere = torch.nn.modules.module
    hooks: list[dict | None] = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    hooks += [everywhere._global_backward_hooks, everywhere._global_backward_pre_hooks]
    for layer in layers:
        hooks += [layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks]
    for tensor in network.tensors.values():
        hooks += hooks_of(tensor)
    if any(hooks):
        return "the model has hooks"
    if any(isinstance(layer, nn.RNNBase) for layer in layers):
        return "the model has a recurrent layer"
    if any(map(_is_compiled, layers)):
        return "the model is scripted or compiled"
    dense = [tensor for tensor in network.tensors.values() if tensor.layout is torch.strided and tensor.numel()]
    if len({tensor.untyped_storage().data_ptr() for tensor in dense}) < len(dense):
        return "some of the model's tensors share their memory"
    return f"the model holds {network.state.unwatchable}" if network.state.unwatchable else ""


def _is_compiled(layer: nn.Module) -> bool:
    wrapped = type(layer).__module__.startswith("torch._dynamo") or layer._compiled_call_impl is not None
    return wrapped or isinstance(layer, torch.jit.ScriptModule)


def _obstacle_to_stacking(network: Network, storage: Layout) -> str:
    if not all(parameter.requires_grad for parameter in network.module.parameters()):
        return "parts of the model are frozen"
    if 2 * storage.size > STACK_LIMITS[network.device.type].parameters:
        return "the model is too large to gain from a stack"
    return ""
