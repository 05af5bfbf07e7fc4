"""The detector of each defence profile. Its policy is in `common/config/policies.py`."""

from fedwarden.client.defence.default.detector import DefaultDetector
from fedwarden.client.defence.detector import Detector
from fedwarden.client.defence.paper import PaperDetector
from fedwarden.client.model.layout import Layout
from fedwarden.common.config.settings import Defence
from fedwarden.common.errors import SetupError

DETECTORS: dict[str, type[Detector]] = {"default": DefaultDetector, "paper": PaperDetector}


def detector(defence: Defence, layout: Layout) -> Detector:
    """The detector of a profile that checks rounds, for a model of this layout."""
    chosen = DETECTORS[defence.profile]
    if chosen.needs_head and not layout.head:
        raise SetupError(
            f"the {defence.profile} profile needs a last layer with one weight row for each label"
        )
    return chosen(defence)
