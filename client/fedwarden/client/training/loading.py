"""Finding a user's `make_task` and weights, so that every site builds the same model."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sized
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
    for field, data in (("data", task.data), ("holdout", task.holdout)):
        sized = isinstance(data, Sized) and hasattr(data, "__getitem__")
        if (data is not None or field == "data") and not (sized and len(data)):  # type: ignore[arg-type]
            raise SetupError(f"the task's {field} must be a Dataset with a length, and not empty")
        if isinstance(data, tuple) and len(data) == 2 and hasattr(data[0], "shape"):
            raise SetupError(f"the task's {field} is a pair of arrays; use TensorDataset(x, y)")
    if task.train:
        try:
            inspect.signature(task.train).bind(task.model, 1)
        except TypeError:
            raise SetupError(
                "the task's train must be callable as train(model, round_number)"
            ) from None
    return task


def read_weights(path: Path, adapter: ModelAdapter, sha256: str = "") -> Checkpoint:
    """Load a safetensors file into the task's model. It must have the digest `sha256`, if given."""
    try:
        content = path.read_bytes()
        if sha256 and hashlib.sha256(content).hexdigest() != sha256:
            raise SetupError(f"{path} is not the file that the charter pins; get it from the admin")
        adapter.model.load_state_dict(safetensors.torch.load(content))
    except OSError as error:
        raise SetupError(f"cannot read the weights {path}: {error.strerror}") from None
    except safetensors.SafetensorError as error:
        raise SetupError(
            f"cannot read {path}: {error}. Weights are never unpickled; save the state_dict with "
            "safetensors.torch.save_file."
        ) from None
    except RuntimeError as error:
        raise SetupError(f"{path} does not fit the task's model: {error}") from None
    return adapter.snapshot()
