"""The doctor's checks that need torch: the device, and a round's worth of the user's task."""

import shutil
import time

import numpy as np
import torch

from fedwarden.client.learner import TorchLearner
from fedwarden.client.model import fixed_point
from fedwarden.client.protocol.declaring import UNCHANGED
from fedwarden.client.protocol.interfaces import TrainingError
from fedwarden.client.protocol.store import ClientStore, model_name
from fedwarden.client.tools.doctor import Check
from fedwarden.client.training.devices import pick_device
from fedwarden.client.training.loading import MakeTask
from fedwarden.common.errors import SetupError
from fedwarden.common.ledger.bounds import PARAMETERS
from fedwarden.common.membership.kit import Kit
from fedwarden.common.storage.blobs import BlobStore


def device(name: str) -> str:
    chosen = pick_device(name)
    if chosen.type == "cuda":
        return f"{chosen}, {torch.cuda.get_device_name(chosen)}"
    if name == "auto" and shutil.which("nvidia-smi"):
        cause = (
            f"the driver does not run CUDA {torch.version.cuda}. Update it, or pass the GPU into "
            "the container"
            if torch.version.cuda
            else "this build of torch has no CUDA. Install one that has"
        )
        raise SetupError(f"this host has NVIDIA's tools, but {cause}; or use --device cpu.")
    return f"training would run on {chosen}"


def task(kit: Kit, make_task: MakeTask, device_name: str, agreed_layout: bytes) -> list[Check]:
    """Build the task, compare its model with the federation's, and train it once."""
    learner = TorchLearner(make_task, kit, pick_device(device_name), rehearse=True)
    history = kit.chain().history
    store = ClientStore(BlobStore(kit.state), history)
    joining = bool(agreed_layout)  # A late member needs no starting weights.
    if history.start and model_name(history.model.digest) in store.blobs:
        model = store.model(history.model.digest)
        learner.adapter.adopt(model.layout)  # It can name the difference.
    else:
        model = learner.adapter.snapshot() if joining else learner.starting_model(reseed=False)
    if agreed_layout not in (b"", model.layout.digest):
        raise SetupError(
            "this model's tensors differ from the federation's. Use the same model code."
        )
    started = time.monotonic()
    try:
        update = learner.train(model, 1, 0, ())
    except TrainingError as error:
        raise SetupError(str(error)) from None
    if not np.isfinite(update).all():
        raise SetupError("training gave NaN. Look for one in the data, or lower the learning rate.")
    if not fixed_point.norms(update, model.layout)[PARAMETERS]:
        raise SetupError(UNCHANGED)
    (about, checks), seconds = learner.summary(), time.monotonic() - started
    return [
        Check("task", "ok", f"{about}; one round's training took {seconds:.1f} s"),
        *(Check("task", "warning", note) for note in learner.notes),
        Check("checks", "ok" if learner.context else "warning", checks.removeprefix("checks: ")),
    ]
