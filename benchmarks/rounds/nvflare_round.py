"""NVFlare's encrypted round, through its own HE components with their default settings."""

import logging

import numpy as np
import tenseal as ts
from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.utils.decomposers import flare_decomposers
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.decomposers import common_decomposers
from nvflare.app_opt.he.intime_accumulate_model_aggregator import (
    HEInTimeAccumulateWeightedAggregator,
)
from nvflare.app_opt.he.model_decryptor import HEModelDecryptor
from nvflare.app_opt.he.model_encryptor import HEModelEncryptor
from nvflare.app_opt.he.model_shareable_generator import HEModelShareableGenerator
from nvflare.fuel.utils import fobs
from nvflare.lighter.impl.he import HEBuilder

from common import measure


def prepare(sizes, clients):
    logging.disable()  # Its components complain of having no engine.
    flare_decomposers.register()
    common_decomposers.register()
    builder = HEBuilder()
    builder.initialize(None, None)
    encryptor, decryptor = (
        HEModelEncryptor(encrypt_layers=[str(n) for n in range(len(sizes))]),
        HEModelDecryptor(),
    )
    generator = HEModelShareableGenerator()
    encryptor.tenseal_context = decryptor.tenseal_context = ts.context_from(
        builder.get_serialized_context(is_client=True)
    )
    generator.tenseal_context = ts.context_from(builder.get_serialized_context())
    context = FLContext()
    context.set_peer_context(FLContext())
    context.set_prop(AppConstants.CURRENT_ROUND, 0)
    zeros = {str(n): np.zeros(size, np.float32) for n, size in enumerate(sizes)}
    context.set_prop(AppConstants.GLOBAL_MODEL, make_model_learnable(zeros, {}))
    aggregator = HEInTimeAccumulateWeightedAggregator(weigh_by_local_iter=False)
    aggregator.handle_event(EventType.START_RUN, context)

    def one_round(update):
        up = 0
        for client in range(clients):
            tensors = {str(n): part for n, part in enumerate(update(client))}
            dxo = DXO(DataKind.WEIGHT_DIFF, tensors, {MetaKey.NUM_STEPS_CURRENT_ROUND: 1})
            message = fobs.dumps(encryptor.process_dxo(dxo, None, context).to_shareable())
            up += len(message)
            received = fobs.loads(message)
            received.set_peer_props({ReservedKey.IDENTITY_NAME: str(client)})
            received.add_cookie(AppConstants.CONTRIBUTION_ROUND, 0)
            assert aggregator.accept(received, context)
        model = generator.shareable_to_learnable(aggregator.aggregate(context), context)
        message = fobs.dumps(generator.learnable_to_shareable(model, context))
        for _ in range(clients):
            shareable = fobs.loads(message)
            decrypted = decryptor.process_dxo(from_shareable(shareable), shareable, context).data
            average = [np.array(decrypted[name], np.float32) for name in zeros]
        return average, up, clients * len(message)

    return one_round


measure(prepare)
