"""What a client keeps in its blob store, and under which names."""

import hashlib
from collections.abc import Mapping

from fedwarden.client.defence.findings import Finding, Trigger
from fedwarden.client.model.checkpoint import BadCheckpointError, Checkpoint
from fedwarden.common.errors import StorageError
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.incidents import Incident
from fedwarden.common.ledger.retention import CertifiedModel
from fedwarden.common.ledger.steps import Step
from fedwarden.common.protocol.effects import Delete, Effects, Write
from fedwarden.common.secure_sum.keystream import derive
from fedwarden.common.storage.blobs import step_item

MAX_TRIGGERS = 8  # How many recovered triggers a client goes on training against.
OWN_FIGURES = "figures"  # This site's metrics, a line of JSON for each round.


def commitment(secret: bytes) -> bytes:
    """The hash by which the ledger knows a group secret."""
    return derive(secret, 32, b"commitment")


def model_name(digest: bytes) -> str:
    return f"model-{digest.hex()}"


def secret_name(key: bytes) -> str:
    return f"secret-{key.hex()}"


def update_name(work: str) -> str:
    return f"update-{work}"


def local_name(round_number: int) -> str:
    """Of this site's local tensors, as its training in a round left them."""
    return f"local-{round_number}"


def samples_name(work: str) -> str:
    """Of the first samples of every member's update, in a screened round."""
    return f"samples-v1-{work}"


def seed_name(height: int) -> str:
    """Of the secret behind the mask keys that this client declared at a height of the ledger."""
    return f"seed-{height}"


def finding_name(height: int) -> str:
    return f"finding-{height}"


def matches_name(name: str, content: bytes) -> bool:
    """Whether `content` is the model or secret that `name` is the hash of."""
    if name.startswith("secret-"):
        return secret_name(commitment(content)) == name
    try:
        Checkpoint.from_bytes(content, bytes.fromhex(name.removeprefix("model-")))
    except BadCheckpointError:
        return False
    return True


class ClientStore:
    """A read-only view of the blob store. Writes leave as effects."""

    def __init__(self, blobs: Mapping[str, bytes], history: History) -> None:
        self.blobs, self._history = blobs, history
        self._newest: Checkpoint | None = None  # Saves reading the next round's model back.

    def model(self, digest: bytes) -> Checkpoint:
        if self._newest and self._newest.digest == digest:
            return self._newest
        try:
            model = Checkpoint.from_bytes(self.blobs[model_name(digest)], digest)
        except (KeyError, BadCheckpointError) as error:
            raise StorageError(
                f"the checkpoint state/vault/{model_name(digest)} is "
                f"{'missing' if isinstance(error, KeyError) else f'damaged: {error}'}. Run the "
                "client to fetch it from the others, or copy that file from another client's kit."
            ) from None
        rounds = (certified.round for certified in self._certified if certified.digest == digest)
        return self.with_local(model, next(rounds, self._history.round))

    def with_local(self, model: Checkpoint, round_number: int) -> Checkpoint:
        """The model of a round, with the local tensors that this site had by then."""
        name = self._local(round_number)
        return model.with_local(self.blobs[name]) if name else model

    def write_model(self, model: Checkpoint) -> Effects:
        self._newest = model
        if model_name(model.digest) not in self.blobs:
            yield Write(model_name(model.digest), model.to_bytes())

    @property
    def secret(self) -> bytes:
        return self.blobs[secret_name(self._history.key)]

    @property
    def spoiled(self) -> str:
        """The name that marks the present secret as having failed a decryption."""
        return f"spoiled-{self._history.key.hex()}"

    @property
    def shifts(self) -> str:
        """The name of the evidence that members of the present roster show false samples."""
        roster = " ".join(self._history.charter.roster).encode()
        return f"shifts-v1-{hashlib.sha256(roster).hexdigest()}"

    @property
    def shared(self) -> list[str]:
        """What every member should hold, and may ask for, the most urgent first."""
        secret = [secret_name(self._history.key)] if self._history.key else []
        return secret + [model_name(digest) for digest in self._history.needed]

    def step_item(self, *parts: object) -> str:
        """The name of something that lasts for the present step only."""
        return step_item(self._history.height, *parts)

    def finding(self, height: int) -> Finding | None:
        """This client's audit at a ledger height, if it recovered a trigger."""
        content = self.blobs.get(finding_name(height))
        return Finding.from_bytes(content) if content else None

    def triggers(self) -> list[Trigger]:
        """The latest triggers that this client recovered, in incidents that a majority upheld."""
        heights = [height for incident in self._upheld for height in incident.audits]
        findings = filter(None, map(self.finding, heights[-MAX_TRIGGERS:]))
        return [trigger for finding in findings for trigger in finding.triggers][-MAX_TRIGGERS:]

    def prune(self) -> Effects:
        """Delete whatever the ledger no longer needs, such as this client's past updates."""
        evidence = [incident.suspect for incident in self._upheld[-1:]]
        models = (model_name(m.digest) for m in [*evidence, *self._history.lineage.set_aside])
        wanted = {*self.shared, *models, self.spoiled, OWN_FIGURES, *self._working_data}
        names = list(self.blobs)
        if any(name.startswith("local-") for name in names):
            wanted |= {local_name(0), local_name(self._history.round + 1)}
            wanted.update(filter(None, (self._local(model.round) for model in self._certified)))
        for name in names:
            if name not in wanted and not name.startswith(("finding-", self.step_item(""))):
                yield Delete(name)

    def _local(self, round_number: int) -> str | None:
        """The name of the newest local tensors that are stored, up to those of a round.

        An earlier round that was rolled back does not count.
        """
        lineage = self._history.lineage
        kept = {0, round_number, *lineage.cohorts, *(model.round for model in lineage.models)}
        rounds = (number for number in kept if number <= round_number)
        newest = max((n for n in rounds if local_name(n) in self.blobs), default=None)
        return None if newest is None else local_name(newest)

    @property
    def _certified(self) -> list[CertifiedModel]:
        history = self._history
        suspects = [history.incident.suspect] if history.incident else []
        return [*reversed(history.lineage.models), *suspects, *history.lineage.set_aside]

    @property
    def _working_data(self) -> list[str]:
        """The updates that may yet be summed or looked into, their keys, and what screening saw."""
        history, sums = self._history, self._history.sums
        if not history.start or history.step is Step.FINISHED:
            return []
        cohorts = filter(None, (sums.cohort, sums.last_round))
        updates = map(update_name, (history.work, *(cohort.work for cohort in cohorts)))
        seeds = [seed_name(sums.cohort.height)] if sums.cohort else []
        return [*updates, *seeds, samples_name(history.work), self.shifts]

    @property
    def _upheld(self) -> list[Incident]:
        return [incident for incident in self._history.incidents if incident.labels]
