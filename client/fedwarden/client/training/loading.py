"""Finding a user's `make_task` and weights, so that every site builds the same model."""

import hashlib
import importlib
import importlib.util
import inspect
import multiprocessing
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.training.adapter import ModelAdapter
from fedwarden.client.training.task import Task
from fedwarden.client.training.user_code import users_code
from fedwarden.common.errors import SetupError

MakeTask = Callable[[str], Task]
_ARGUMENTS = {
    "train": ("model", "round_number"),
    "loss": ("model", "batch"),
    "collate": ("items",),
    "evaluate": ("model",),
}


def find(spec: str, default: str = "make_task") -> MakeTask:
    """The function that `task.py:make_task` or `package.module:make_task` names."""
    source, _, name = spec.partition(":")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise SetupError(f"there is no task file {source}; give one as path/to/task.py:make_task")
    # On the path, so that its own imports work, also in DataLoader workers.
    sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))
    with users_code(f"importing {source}"):
        if is_file:
            stem = Path(source).stem
            found = importlib.util.spec_from_file_location(
                f"fedwarden_task_{stem}" if stem in sys.modules else stem, source
            )
            assert found
            assert found.loader
            module = sys.modules[found.name] = importlib.util.module_from_spec(found)
            found.loader.exec_module(module)
        else:
            module = importlib.import_module(source)
    # Python's own default pickles a DataLoader's dataset, and so refuses lambdas and local classes.
    if sys.platform == "linux" and not multiprocessing.get_start_method(allow_none=True):
        multiprocessing.set_start_method("fork")
    function: MakeTask | None = getattr(module, name or default, None)
    if not callable(function):
        raise SetupError(f"{source} has no function {name or default}(client_name)")
    return function


def build(make_task: MakeTask, name: str, seed: int, *, reseed: bool = False) -> Task:
    """Call `make_task` with torch's generator at the charter's seed.

    Args:
        reseed: Seed it again as the first parameter is made. This gives the same weights even
            if sites draw different random numbers first, but it would also give them the same
            random data afterwards, so only the model of such a task is used.
    """

    def seed_once(*_: object) -> None:
        if pending:
            torch.manual_seed(pending.pop())

    pending = [seed] if reseed else []
    torch.manual_seed(seed)
    with register_module_parameter_registration_hook(seed_once), users_code(f"make_task({name!r})"):
        task = make_task(name)
    if not isinstance(task, Task) or not isinstance(task.model, torch.nn.Module):
        got = f"a model that is {task.model!r:.60}" if isinstance(task, Task) else f"{task!r:.60}"
        raise SetupError(f"make_task must return Task(model=<an nn.Module>, data=...), not {got}")
    for field, names in _ARGUMENTS.items():
        try:
            if (function := getattr(task, field)) is not None:
                inspect.signature(function).bind(*names)
        except TypeError:
            form = f"{field}({', '.join(names)})"
            raise SetupError(f"the task's {field} must be callable as {form}") from None
    if isinstance(task.loss, torch.nn.modules.loss._Loss):
        raise SetupError(
            "the task's loss is called as loss(model, batch). For a criterion, write "
            "loss=lambda model, batch: criterion(model(batch[0]), batch[1])"
        )
    return task


def read_weights(path: Path, adapter: ModelAdapter, sha256: str = "") -> Checkpoint:
    """Load a safetensors file into the task's model. It must have the digest `sha256`, if given."""
    try:
        content = path.read_bytes()
        if sha256 and hashlib.sha256(content).hexdigest() != sha256:
            raise SetupError(f"{path} is not the file that the charter pins; get it from the admin")
        load_state(adapter, safetensors.torch.load(content))
    except OSError as error:
        raise SetupError(f"cannot read the weights {path}: {error.strerror}") from None
    except safetensors.SafetensorError as error:
        raise SetupError(
            f"cannot read {path}: {error}. Weights are never unpickled; save the state_dict with "
            "safetensors.torch.save_file."
        ) from None
    except RuntimeError as error:
        raise SetupError(f"{path} does not fit the task's model: {error}") from None
    adapter.start_here()
    return adapter.snapshot()


def load_state(
    adapter: ModelAdapter, tensors: Mapping[str, torch.Tensor], *, optional: Sequence[str] = ()
) -> None:
    """`load_state_dict`, for tensors that may be named with or without a wrapper's prefix.

    One name of tied tensors is enough, and those that are local or `optional` may be missing.
    """
    state, own = adapter.state, adapter.model.state_dict()
    given = {state.plain(name): tensor for name, tensor in tensors.items()}
    if not given.keys() & set(map(state.plain, own)):  # It was saved from inside a wrapper.
        given = {name.partition(".")[2]: tensor for name, tensor in given.items()}
    for slot in adapter.layout.slots:
        names = list(map(state.plain, slot.names))
        if found := [given[name] for name in names if name in given]:
            given |= dict.fromkeys(names, found[0])
        elif slot.kind != "local" and names[0] not in optional:
            raise RuntimeError(f"it lacks {names[0]}")
    if unexpected := given.keys() - set(map(state.plain, own)):
        raise RuntimeError(f"the model has no {min(unexpected)}")
    own.update({key: given[state.plain(key)] for key in own if state.plain(key) in given})
    adapter.model.load_state_dict(own)
