"""Your own network on each site's folder of images, `sites/NAME/LABEL/`.

fedwarden simulate --task examples/image_folder.py --clients a,b,c
"""

from torch import nn

from fedwarden.client import Task
from fedwarden.client.image_folder import ImageFolder

LABELS = ["bag", "sandal", "trouser"]  # In the same order at every site, even one that lacks some.


def make_task(client_name: str) -> Task:
    model = nn.Sequential(
        nn.Conv2d(3, 16, 4, stride=2, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, len(LABELS)),
    )
    data, holdout = ImageFolder(f"sites/{client_name}", LABELS, size=28).split()
    return Task(model, data, holdout)
