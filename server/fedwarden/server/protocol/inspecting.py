"""The coordinator's handlers for an inspection. The members work out who cheated."""

from fedwarden.common.ledger import disputes
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.phases import Phase
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.server.protocol.waiting import Handler, Script, Waiter


def _project(waiter: Waiter, phase: Phase) -> Script[None]:
    cohort, said = waiter.state.history.sums.open, waiter.state.statements["projections"]
    yield from waiter.bundle_all(
        phase, cohort.members, lambda: set(disputes.projections(cohort, said.values()))
    )


def _disclose(waiter: Waiter, phase: Phase) -> Script[None]:
    state, cohort = waiter.state, waiter.state.history.sums.open
    said = disputes.projections(cohort, state.bundled("projections"))
    if not (conflict := disputes.first_conflict(cohort, said)):
        yield from state.publish_uploads(wire.SIGNED, cohort.members, cohort.digest)
        return

    def valid() -> list[str]:
        offered = state.statements["disclosure"].items()
        return [name for name, s in offered if disputes.disclosed(cohort, conflict, s)]

    if not state.has_bundled("disclosure"):
        # Either member's key opens their mask.
        yield from waiter.await_all(phase, conflict, lambda: set(conflict if valid() else ()))
        yield from state.bundle("disclosure", [state.statements["disclosure"][valid()[0]]])
    yield from state.publish_bundle("disclosure")


HANDLERS: dict[Phase, Handler] = {phases.PROJECT: _project, phases.DISCLOSE: _disclose}
