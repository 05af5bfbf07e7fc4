"""fedwarden's round: declared sizes, masks, checksums and the check of the sum's bound."""

import secrets

import numpy as np

from common import measure
from fedwarden.client.model import fixed_point
from fedwarden.client.model.layout import Layout, Slot
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.ledger.steps import Step
from fedwarden.common.secure_sum import declared, quantisation
from fedwarden.common.secure_sum.adder import Adder
from fedwarden.common.secure_sum.channel import Channel, group_cipher
from fedwarden.common.secure_sum.masks import Masks, Pair, mask_key
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb


def prepare(sizes, clients):
    secret, names, sent = secrets.token_bytes(32), tuple(map(str, range(clients))), [0, 0]
    slots = (
        Slot(names=(f"w{n}",), shape=(size,), dtype="float32", kind="parameter", layer=n)
        for n, size in enumerate(sizes)
    )
    layout = Layout(slots=slots, head=None)
    group_cipher(secret)

    def declare(key, update):
        return pb.Declaration(
            mask_keys=[key.public_key().public_bytes_raw()],
            norms=map(declared.norm_level, fixed_point.norms(update, layout)),
            peaks=declared.peak_levels(quantisation.peaks(update, sizes)),
        )

    def one_round(update):
        keys = {name: mask_key(secrets.token_bytes(32)) for name in names}
        flat = {name: np.concatenate(update(int(name))) for name in names}
        said = {name: declare(keys[name], flat[name]) for name in names}
        size = sum(declaration.ByteSize() for declaration in said.values())
        sent[:] = sent[0] + size, sent[1] + clients * size
        samples, bounds = dict.fromkeys(names, 1), dict.fromkeys(names, (np.inf, np.inf))
        cohort = Cohort(
            Step.ROUND, 0, b"", "", b"", False, False, names, (), said, samples, bounds, {}
        )
        adder, pieces, parties = Adder(names, sum(sizes)), [], []
        for name in names:
            point, channel = (
                fixed_point.FixedPoint(cohort, layout),
                Channel(secret, b"", names, sum(sizes)),
            )
            parties.append((point, channel))
            masks = Masks(
                Pair.of(name, keys[name], n, cohort.mask_key(n, name)) for n in cohort.peers(name)
            )
            for index, data in enumerate(
                channel.upload(name, point.quantise(name, flat[name]), masks)
            ):
                message = wire.Up(piece=wire.Piece(index=index, data=data)).SerializeToString()
                sent[0] += len(message)
                if total := adder.add(name, index, wire.Up.FromString(message).piece.data):
                    pieces.append(wire.Down(piece=wire.Piece(data=total)).SerializeToString())
        while parties:
            point, channel = parties.pop()
            for index, message in enumerate(pieces):
                sent[1] += len(message)
                channel.read(index, wire.Down.FromString(message).piece.data)
            assert point.within_bound(fixed_point.norms(channel.total, layout, point.units))
            average = quantisation.restore(channel.total, sizes, point.units)
        return [average], *sent

    return one_round


measure(prepare)
