"""In-process federations of real torch tasks."""

import torch

from fedwarden.client.binding import state_dict
from fedwarden.client.learner import TorchLearner
from fedwarden.lab.federation import Federation
from support.scripted import final_model

CPU = torch.device("cpu")


def torch_learners(kits, make_task, device=CPU):
    return {name: TorchLearner(make_task, name, kit.charter, device) for name, kit in kits.items()}


def run_task(kits, make_task, device=CPU):
    federation = Federation(kits, torch_learners(kits, make_task, device))
    federation.run()
    return federation


def released(federation, model):
    model.load_state_dict(state_dict(final_model(federation)))
    return model
