"""The starting model, and the frozen tensors that must be the same at every site ever after."""

from collections.abc import Callable

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.training import frozen, loading
from fedwarden.client.training.adapter import ModelAdapter
from fedwarden.common.errors import SetupError
from fedwarden.common.membership.kit import WEIGHTS, Kit


class Start:
    """Where this site's starting weights come from.

    Args:
        reseeded: Builds the model again, with the generator seeded as its first parameter is made.
    """

    def __init__(
        self, adapter: ModelAdapter, kit: Kit, reseeded: Callable[[], ModelAdapter]
    ) -> None:
        self._adapter, self._kit, self._reseeded = adapter, kit, reseeded

    def model(self, *, reseed: bool) -> Checkpoint:
        """What this site proposes to start from."""
        if pinned := self._kit.charter.run.weights:
            return loading.read_weights(self._kit.path / WEIGHTS, self._adapter, pinned)
        if reseed:
            self._adapter.state.assign(self._reseeded().state.tensors())
            self._adapter.start_here()
        return self._adapter.snapshot()

    def agree_with(self, model: Checkpoint) -> None:
        """Give the module the layout and the frozen tensors of one of the federation's models."""
        adapter, folder = self._adapter, self._kit.state
        adapter.adopt(model.layout)
        stored = frozen.path(folder, model.frozen).exists()
        if adapter.frozen.digest != model.frozen:
            if stored:
                adapter.state.assign(frozen.read(folder, model.frozen))
                adapter.start_here()
            else:
                self.model(reseed=True)
        if adapter.frozen.digest != model.frozen:
            raise SetupError(
                "this client's frozen tensors differ from the federation's, and they are never "
                "sent. Load the same pretrained weights as the other sites, or copy "
                f"{frozen.path(folder, model.frozen).name} into {folder} from one of their kits."
            )
        if model.frozen and not stored:
            frozen.store(folder, adapter.frozen, adapter.state)
