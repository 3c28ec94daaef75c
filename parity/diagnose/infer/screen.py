"""A first look at every suspect, from a few backward passes.

The gradient of the error at a node's output tells how well any small change there lines up with the error. The
gradients of random vectors tell how large that change's effect would be.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from parity.diagnose.infer.channels import ChannelFit
from parity.diagnose.infer.network import Patches
from parity.diagnose.infer.trials import Suspect, Trial, Trials

_PROBES = 4
_MOST_INPUTS = 3


def screen(trials: Trials, suspects: Sequence[Suspect], fits: Sequence[ChannelFit]) -> list[Suspect]:
    """`suspects` that change anything, most promising first. Each of `fits` is shown the gradients too."""
    network = trials.network
    patches = [suspect.patches(suspect.value) for suspect in suspects]
    nodes = {name for one in patches for name in one} | {fit.layer for fit in fits}
    names = [output for name in nodes for output in network.replay.steps[name].outputs]
    products = []
    for seed, trial in enumerate(trials.fitting[:_MOST_INPUTS]):
        gradients = _gradients(trial, names, seed)
        products.append(_products(trial, patches, gradients))
        for fit in fits:
            fit.observe(trial, gradients.get(fit.output))
    stacked = torch.stack(products).double().cpu()
    along, size = stacked[..., 0].sum(0), stacked[..., 1:].square().mean(-1).sum(0)
    ranked = []
    for suspect, dot, energy in zip(suspects, along.tolist(), size.tolist(), strict=True):
        if 1e-9 < energy < torch.inf:
            value = max(-1.0, suspect.value * dot / energy) if suspect.linear else suspect.value
            score = (abs(dot) if suspect.linear else dot) / energy**0.5
            ranked.append((score, replace(suspect, value=value, step=-value / 4 if suspect.linear else suspect.step)))
    return [suspect for _, suspect in sorted(ranked, key=lambda pair: -pair[0])]


def _gradients(trial: Trial, names: Sequence[str], seed: int) -> dict[str, Tensor]:
    """For each tensor, those of the error and then of the random vectors, on a new first axis."""
    network, residual, wanted, live = trial.network, trial.residual, set(names), {}

    def visit(name: str, tensor: Tensor) -> Tensor | None:
        if name not in wanted or not tensor.is_floating_point():
            return None
        live[name] = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
        return live[name]

    with torch.enable_grad():
        vector = residual.vector(network.run(residual.inputs, visit=visit))
    if not vector.requires_grad:
        return {}
    random = torch.Generator(vector.device).manual_seed(seed)
    found = {name: x.new_zeros(1 + _PROBES, *x.shape, dtype=torch.bfloat16) for name, x in live.items()}
    for index in range(1 + _PROBES):
        direction = torch.empty_like(vector).normal_(generator=random) if index else residual.error
        direction = direction / max(trial.energy, 1e-30) ** 0.5  # So that each input counts alike.
        direction = direction if index else direction / max(trial.energy, 1e-30) ** 0.5
        gradients = torch.autograd.grad(vector, list(live.values()), direction, retain_graph=True, allow_unused=True)
        for name, gradient in zip(live, gradients, strict=True):
            if gradient is not None:
                found[name][index] = gradient
    return found


def _products(trial: Trial, patches: Sequence[Patches], gradients: dict[str, Tensor]) -> Tensor:
    """For each suspect, its local change times each gradient."""
    steps, tensors = trial.network.replay.steps, trial.tensors
    totals = torch.zeros(len(patches), 1 + _PROBES, device=trial.network.replay.device)
    by_node: dict[str, list[int]] = {}
    for index, one in enumerate(patches):
        for node in one:
            by_node.setdefault(node, []).append(index)
    for node, indices in by_node.items():
        results = [steps[node].call(tensors, patches[index][node]) for index in indices]
        for position, name in enumerate(steps[node].outputs):
            if name in gradients:
                changes = torch.stack([result[position] for result in results]).sub_(tensors[name])
                totals[indices] += changes.flatten(1) @ gradients[name].flatten(1).float().T
    return totals
