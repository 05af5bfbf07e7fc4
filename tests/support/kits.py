from fedwarden.common.membership import founding
from fedwarden.common.membership.kit import Kit
from fedwarden.lab.local.processes import free_port


def make_kits(folder, names, **settings):
    tables = {"coordinator": {"port": free_port()}, **settings}
    tables["run"] = {"rounds": 3, **settings.get("run", {})}
    founding.found(folder, list(names), tables)
    return {name: Kit.open(folder / name, "client") for name in names}


def coordinator_kit(kits):
    return Kit.open(next(iter(kits.values())).path.parent / "coordinator", "coordinator")
