"""Tells whether a Q-network does nothing but launch the same kernels on every batch, in either mode."""

import dis
from types import CodeType

import torch as th
from stable_baselines3.dqn.policies import QNetwork as StockQNetwork
from torch import nn

from sb3_mrm.dqn.fast.guard import Guard
from sb3_mrm.dqn.policies import GridCNN
from sb3_mrm.dqn.policies.layers import NoisyLinear
from sb3_mrm.dqn.policies.networks import QNetwork

_LAYERS = {
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm, nn.GroupNorm, nn.MaxPool2d, nn.AvgPool2d),
    *(
        nn.ReLU,
        nn.LeakyReLU,
        nn.ELU,
        nn.GELU,
        nn.SiLU,
        nn.Tanh,
        nn.Sigmoid,
        nn.Identity,
        nn.Flatten,
        nn.Unflatten,
    ),
    *(nn.Sequential, nn.ModuleDict, nn.ModuleList, NoisyLinear, GridCNN, QNetwork, StockQNetwork),
}
# All that any other module's `forward` may name, apart from its own layers and parameters.
_GLOBALS = (th, nn, nn.functional)
_ATTRIBUTES = {
    *("relu", "leaky_relu", "elu", "gelu", "silu", "tanh", "sigmoid", "mean", "cat", "float", "contiguous"),
    *("permute", "movedim", "transpose", "flatten", "reshape", "view", "squeeze", "unsqueeze"),
    *("size", "shape", "nn", "functional", "items", "append"),
}
_SIDE_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME")


def is_fixed(guard: Guard, network: nn.Module) -> bool:
    """Tell whether the network consists of stock layers, and modules that only pass tensors between them."""
    return (
        type(network) in (QNetwork, StockQNetwork)
        and guard.is_stock(network, "extract_features")
        and (type(network) is StockQNetwork or guard.is_stock(network, "logits"))
        and all(_is_fixed_module(guard, module) for module in network.modules())
    )


def takes_any_layout(network: nn.Module) -> bool:
    """Tell whether a fixed network works on images that lie channels last in memory, as ``view`` does not."""
    own = (module for module in network.modules() if type(module) not in _LAYERS)
    return all("view" not in module.forward.__code__.co_names for module in own)


def _is_fixed_module(guard: Guard, module: nn.Module) -> bool:
    if type(module) not in _LAYERS:
        return _only_connects_layers(guard, module)
    if guard.members(module._buffers) or any(map(th.is_tensor, vars(module).values())):
        return False  # only parameters are watched for being replaced
    guard.settings(module)
    return guard.is_stock(module, "forward")


def _only_connects_layers(guard: Guard, module: nn.Module) -> bool:
    forward = guard.attribute(module, "forward")
    if "forward" in vars(module) or type(module).__call__ is not nn.Module.__call__:
        return False
    code = getattr(forward, "__code__", None)
    if code is None or code.co_freevars or code.co_argcount + code.co_kwonlyargcount != 2:
        return False
    members = module._modules.keys() | module._parameters.keys()
    unknown = {name for name in _ATTRIBUTES if hasattr(module, name) and not hasattr(nn.Module, name)}
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in _SIDE_EFFECTS or isinstance(name, CodeType):
            return False
        if instruction.opname == "LOAD_GLOBAL":
            if not any(forward.__globals__.get(name) is each for each in _GLOBALS):
                return False
        elif instruction.opcode in dis.hasname and name not in members | (_ATTRIBUTES - unknown):
            return False
    return True
