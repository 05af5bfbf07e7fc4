"""The benchmark's models, as the sizes of their float tensors."""

import torch
from torchvision import models

from fedwarden.lab.models import paper_network

BUILDERS = {
    "1M": lambda: paper_network((1, 28, 28), 10, 0.305),
    "ResNet-18": models.resnet18,
    "paper CIFAR-10": lambda: paper_network((3, 32, 32), 10, 1),
    "ShuffleNet": models.shufflenet_v2_x0_5,
}


def sizes(name):
    with torch.device("meta"):
        state = BUILDERS[name]().state_dict()
    return [tensor.numel() for tensor in state.values() if tensor.is_floating_point()]
