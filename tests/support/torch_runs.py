"""In-process federations of real torch tasks, on CUDA where there is one."""

from fedwarden.client.defence.context import AuditContext
from fedwarden.client.training import frozen
from fedwarden.client.training.adapter import state_dict
from fedwarden.client.training.devices import pick_device
from fedwarden.client.training.preparation import prepare
from fedwarden.common.protocol.effects import Append, Write, apply_effects
from fedwarden.common.storage import disk
from fedwarden.lab.local.federation import Federation
from fedwarden.lab.repeatable import RepeatableLearner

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
    """Load into `model` what site a would export."""
    checkpoint = federation.model("a")
    stored = frozen.read(federation.kits["a"].state, checkpoint.frozen) if checkpoint.frozen else {}
    model.load_state_dict(state_dict(checkpoint) | stored)
    return model


def save(federation, name):
    """Put what a client holds into its kit, for the commands that read one."""
    kit, held = federation.kits[name], federation.stores[name]
    with disk.open_store(kit.state) as store:
        stored = len(disk.read_ledger(kit.state))
        appends = [Append(*entry) for entry in enumerate(held.ledger)][stored:]
        list(apply_effects(iter([*appends, *(Write(*item) for item in held.blobs.items())]), store))
    return kit
