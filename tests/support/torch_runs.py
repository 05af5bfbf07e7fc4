"""In-process federations of real torch tasks, on CUDA where there is one."""

from fedwarden.client.defence.context import AuditContext
from fedwarden.client.training.adapter import state_dict
from fedwarden.client.training.devices import pick_device
from fedwarden.client.training.preparation import prepare
from fedwarden.lab.local.federation import Federation
from fedwarden.lab.repeatable import RepeatableLearner
from support.scripted import final_model

DEVICE = pick_device("auto")


def torch_learners(kits, make_task, device=DEVICE):
    return {name: RepeatableLearner(make_task, kit, device) for name, kit in kits.items()}


def run_task(kits, make_task, device=DEVICE):
    federation = Federation(kits, torch_learners(kits, make_task, device))
    federation.run()
    return federation


def audit_context(task):
    return AuditContext(prepare(task, DEVICE))


def released(federation, model):
    model.load_state_dict(state_dict(final_model(federation)))
    return model
