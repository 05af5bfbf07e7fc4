"""Flower's SecAgg+ round, which masks updates and shows the server the model."""

import logging
import os
from types import SimpleNamespace

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

import numpy as np
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays, serde
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.supercore.task_identity import TaskIdentity

from common import measure

MAX_NEIGHBOURS = 21  # SecAgg+ masks with a few neighbours, where fedwarden masks with everyone.


def context(node):
    return Context(1, node, {}, RecordDict(), {})


class Grid:
    """Passes each message through protobuf to a client in this process."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, app, clients):
        self.app, self.sent = app, [0, 0]
        self.contexts = {node: context(node) for node in range(10, 10 + clients)}

    def get_node_ids(self):
        return list(self.contexts)

    def carry(self, message, direction):
        proto = serde.message_to_proto(message)
        serialised = proto.SerializeToString()
        self.sent[direction] += len(serialised)
        return serde.message_from_proto(type(proto).FromString(serialised))

    def send_and_receive(self, messages, timeout=None):
        return [
            self.carry(self.app(self.carry(m, 1), self.contexts[m.metadata.dst_node_id]), 0)
            for m in messages
        ]


def prepare(sizes, clients):
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    logging.getLogger("flwr").setLevel(logging.ERROR)
    start = ndarrays_to_parameters([np.zeros(size, np.float32) for size in sizes])

    def one_round(update):
        averages = []

        class Site(NumPyClient):
            def __init__(self, node):
                self.client = node - 10

            def fit(self, parameters, config):
                return update(self.client), 1000, {}

        class Recording(FedAvg):
            def aggregate_fit(self, *arguments):
                parameters, metrics = super().aggregate_fit(*arguments)
                averages.append(parameters_to_ndarrays(parameters))
                return parameters, metrics

        def client_fn(context: Context):
            return Site(context.node_id).to_client()

        grid = Grid(ClientApp(client_fn, mods=[secaggplus_mod]), clients)
        strategy = Recording(fraction_evaluate=0, initial_parameters=start)
        shares = min(clients, MAX_NEIGHBOURS)
        workflow = DefaultWorkflow(SecAggPlusWorkflow(shares, shares // 2 + 1))
        workflow(grid, LegacyContext(context(0), ServerConfig(1), strategy))
        return averages[0], *grid.sent

    return one_round


measure(prepare)
