"""fedwarden's sealed round: the scale sum and the update's, with masks and checksums."""

import secrets

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from common import measure
from fedwarden.common.secure_sum import quantisation
from fedwarden.common.secure_sum.adder import Adder
from fedwarden.common.secure_sum.channel import Channel, group_cipher
from fedwarden.common.secure_sum.chunks import BINS
from fedwarden.common.secure_sum.masks import Masks
from fedwarden.proto.v1 import federation_pb2 as wire


def prepare(sizes, clients):
    secret, names, sent = secrets.token_bytes(32), list(map(str, range(clients))), [0, 0]
    group_cipher(secret)

    def secure_sum(context, length, values, masks):
        """Yields the total as each client decrypts it."""
        adder, pieces = Adder(names, length), []
        channels = [Channel(secret, context, names, length) for _ in names]
        for client, channel in enumerate(channels):
            for index, data in enumerate(
                channel.upload(names[client], values(client), masks[client])
            ):
                message = wire.Up(upload=wire.Piece(index=index, data=data)).SerializeToString()
                sent[0] += len(message)
                if total := adder.add(
                    names[client], index, wire.Up.FromString(message).upload.data
                ):
                    pieces.append(wire.Down(sum=wire.Piece(data=total)).SerializeToString())
        while channels:
            channel = channels.pop()
            for index, message in enumerate(pieces):
                sent[1] += len(message)
                channel.read(index, wire.Down.FromString(message).sum.data)
            yield channel.total

    def one_round(update):
        keys = {name: X25519PrivateKey.generate() for name in names}
        public = {name: key.public_key().public_bytes_raw() for name, key in keys.items()}
        masks = [Masks(name, key, public) for name, key in keys.items()]
        flat = [np.concatenate(update(client)) for client in range(clients)]

        def marks(client):
            return quantisation.marks(quantisation.peaks(flat[client], sizes))

        def steps(client):
            return quantisation.quantise(flat[client], sizes, limits[client], 1 / clients)

        limits = [
            quantisation.ranges(h, clients)
            for h in secure_sum(b"scale", len(sizes) * BINS, marks, masks)
        ]
        for total in secure_sum(b"update", sum(sizes), steps, masks):
            average = quantisation.restore(total, sizes, limits[0])
        return [average], *sent

    return one_round


measure(prepare)
