"""CycleGAN's generator checkpoints (`latest_net_G*.pth`) as one-hop models."""

import pickle
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from hopmix.models.card import HopperCard, Provenance, ResNetSpec
from hopmix.models.errors import InputError
from hopmix.models.files.bands import PixelFormat
from hopmix.models.files.open import LFS_POINTER
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.schema import explain

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_PREFIXES = re.compile(r"^((module|_orig_mod)\.)+")
"""What DataParallel and torch.compile put before each key."""
_WANTED = "only CycleGAN's ResNet generator with instance norm can be imported"

State = dict[str, Tensor]


def import_cyclegan(
    paths: Sequence[Path], size: int, names: tuple[str, str], provenance: Provenance
) -> Hopper:
    """`paths` is G_A, which maps A to B, and optionally G_B."""
    states = [_read(path) for path in paths]
    specs = [_spec(path, state) for path, state in zip(paths, states, strict=True)]
    if specs[0] != specs[-1]:
        raise InputError(f"{paths[0]} and {paths[1]} differ in width or blocks: import them apart")
    a, b = _channels(states[0], specs[0])
    try:
        card = HopperCard(
            formats=(PixelFormat(channels=a), PixelFormat(channels=b)),
            domains=names,
            size=size,
            hops=1,
            generator=specs[0],
            reversible=len(paths) == 2,
            training=provenance,
        )
    except ValidationError as error:
        raise InputError(explain(error)) from error
    model = Hopper(card).eval().requires_grad_(False)
    for path, state, target in zip(paths, states, (1, 0), strict=False):
        _fill(model.generators[target], specs[0].blocks, state, path)
    return model


def _unwrapped(saved: object, path: Path) -> State:
    """The state dict itself, which training scripts often save inside a dict of other things."""
    found = dict(_state_dicts(saved, ""))
    generators = {
        name: state for name, state in found.items() if any("conv_block" in k for k in state)
    }
    if len(choices := generators or found) != 1:
        held = f"several networks ({', '.join(choices)})" if choices else "no state dict"
        raise InputError(f"{path} holds {held}: save the generator's state_dict() alone")
    return next(iter(choices.values()))


def _state_dicts(saved: object, name: str) -> Iterator[tuple[str, State]]:
    if not isinstance(saved, dict) or not saved or name.count("/") > 3:
        return
    if all(isinstance(key, str) and isinstance(v, Tensor) for key, v in saved.items()):
        yield name.lstrip("/"), saved
    else:
        for key, value in saved.items():
            yield from _state_dicts(value, f"{name}/{key}")


def _read(path: Path) -> State:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer: run `git lfs pull` to get the weights")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or holds more than weights and is not safe to load: "
            "save the generator's state_dict() alone"
        ) from error
    named = {_PREFIXES.sub("", str(key)): tensor for key, tensor in _unwrapped(state, path).items()}
    # Published files carry statistics that CycleGAN itself throws away. Dropout shifts a number.
    return {
        key.replace("conv_block.6.", "conv_block.5.") if tensor.ndim == 4 else key: tensor
        for key, tensor in named.items()
        if not key.endswith(_STATISTICS)
    }


def _spec(path: Path, state: State) -> ResNetSpec:
    first, stranger = state.get("model.1.weight"), None
    if any(key.endswith(".filt") for key in state):
        stranger = "a CUT generator, which resamples through blur filters"
    elif any(key.startswith("model.model.") for key in state):
        stranger = "a U-Net generator"
    elif "model.0.weight" in state:
        stranger = "a discriminator"
    elif "model.2.weight" in state:
        stranger = "a generator with batch norm"
    elif first is None or first.ndim != 4:
        stranger = "some other network"
    elif "model.1.bias" not in state:
        stranger = "a generator without norms"
    if stranger or first is None:
        raise InputError(f"{path} is {stranger}: {_WANTED}")
    blocks = sum(bool(re.fullmatch(r"model\.\d+\.conv_block\.1\.weight", key)) for key in state)
    return ResNetSpec(width=len(first), blocks=blocks, cyclegan=True)


def _channels(state: State, spec: ResNetSpec) -> tuple[int, int]:
    """Those of the generator's input and output. If its last layer is missing, `_fill` says so."""
    first = state["model.1.weight"].size(1)
    return first, len(state.get(f"model.{17 + spec.blocks}.weight", range(first)))


def _fill(generator: nn.Module, blocks: int, state: State, path: Path) -> None:
    """Every bias but the last is dropped, since the instance norm after it cancels it."""
    inner = [f"{10 + block}.conv_block.{conv}" for block in range(blocks) for conv in (1, 5)]
    layers = [1, 4, 7, *inner, 10 + blocks, 13 + blocks, 17 + blocks]
    convs = [m for m in generator.modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d)]
    wanted = {
        f"model.{layer}.{name}": parameter
        for layer, conv in zip(layers, convs, strict=True)
        for name, parameter in conv.named_parameters()
    }
    odd = [key for key in wanted if key not in state or state[key].shape != wanted[key].shape]
    odd += [key for key in state if key not in wanted and not key.endswith(".bias")]
    if odd:
        raise InputError(f"{path} has another layout at {odd[0]}: {_WANTED}")
    for key, parameter in wanted.items():
        parameter.copy_(state[key])
