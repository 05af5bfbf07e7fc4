"""A new head on a frozen ResNet-18, pretrained on ImageNet. It needs `pip install huggingface_hub`.

fedwarden simulate --task examples/fine_tune.py --clients a,b,c
"""

from typing import Self

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torchvision.models import resnet18

from fedwarden.client import Task
from fedwarden.client.image_folder import ImageFolder

LABELS = ["bag", "sandal", "trouser"]
WEIGHTS = "timm/resnet18.a1_in1k", "model.safetensors"


class FineTuned(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = resnet18().requires_grad_(False)
        self.backbone.load_state_dict(load_file(hf_hub_download(*WEIGHTS)))
        self.backbone.fc = nn.Identity()
        self.head = nn.Linear(512, len(LABELS))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # From [-1, 1] to about ImageNet's scale. No `no_grad` here: the audit needs the gradient.
        return self.head(self.backbone((images + 0.1) / 0.45))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()  # Or its BatchNorm statistics would go on changing.
        return self


def make_task(client_name: str) -> Task:
    data, holdout = ImageFolder(f"sites/{client_name}", LABELS, size=32).split()
    return Task(FineTuned(), data, holdout)
