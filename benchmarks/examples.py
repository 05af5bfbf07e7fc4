"""An example's result beside plain FedAvg and pooled training. See docs/results.md.

DATA=FOLDER python benchmarks/examples.py NAME SEEDS [TABLE.KEY=VALUE ...]
"""

import json
import logging
import sys
import tempfile
from pathlib import Path
from statistics import mean

import torch
from torch.utils.data import ConcatDataset

from fedwarden.client.training import loading
from fedwarden.client.training.devices import pick_device
from fedwarden.client.training.loop import fit
from fedwarden.client.training.preparation import prepare
from fedwarden.client.training.seeds import seeded
from fedwarden.client.training.sources import Source
from fedwarden.common.ledger import metrics
from fedwarden.common.membership import founding
from fedwarden.common.membership.kit import Kit
from fedwarden.lab.local.federation import Federation
from fedwarden.lab.repeatable import RepeatableLearner

SITES = {"heart": ["cleveland", "hungarian", "switzerland", "va"]}
DEVICE = pick_device("auto")


def scores(learners, model):
    """Pooled over every site's holdout, and each site's accuracy averaged as FLamby does."""
    measured, found = [learner.measure(model) for learner in learners], {}
    for name, first in measured[0].items():
        words = [sum(column) for column in zip(*(m[name].words for m in measured), strict=True)]
        if first.states:
            found |= learners[0].pooled({name: words})
        else:
            weight, total = metrics.decode_all(words)
            found[name] = total / weight
    return found | {"accuracy by site": mean(m["accuracy"].own["accuracy"] for m in measured)}


def unprotected(make_task, charter, sources):
    """Plain FedAvg over these sources, by site. Each has the same random numbers as in the run."""
    run, name = charter.run, charter.members[0].name
    prepared = prepare(loading.build(make_task, name, run.seed), DEVICE)
    model, total = prepared.task.model, sum(source.size for source in sources.values())
    trained = [p for p in model.parameters() if p.requires_grad]
    steps = charter.training.steps * len(charter.members) // len(sources)
    for number in range(1, run.rounds + 1):
        start, average = torch.nn.utils.parameters_to_vector(trained).detach(), 0
        settings = charter.training.in_round(number, run.rounds).model_copy(update={"steps": steps})
        for name, source in sources.items():
            torch.nn.utils.vector_to_parameters(start.clone(), trained)
            with seeded(DEVICE, run.seed, name, "train", number, 0):
                fit(model, source, settings, prepared.loss)
            average += source.size / total * torch.nn.utils.parameters_to_vector(trained).detach()
        torch.nn.utils.vector_to_parameters(average, trained)
    return prepared.adapter.snapshot()


def compare(name, tables, folder):
    make_task = loading.find(f"{Path(__file__).parents[1]}/examples/{name}.py")
    founding.found(folder, sites := SITES.get(name, ["a", "b", "c"]), tables)
    kits = {site: Kit.open(folder / site, "client") for site in sites}
    learners = {site: RepeatableLearner(make_task, kit, DEVICE) for site, kit in kits.items()}
    federation = Federation(kits, learners)
    federation.run()
    charter, tasks = federation.history.charter, {n: site.task for n, site in learners.items()}
    apart = {site: Source(task.data, task.collate) for site, task in tasks.items()}
    together = Source(
        ConcatDataset([task.data for task in tasks.values()]), tasks[sites[0]].collate
    )
    models = {
        "fedwarden": federation.model(sites[0]),
        "plain FedAvg": unprotected(make_task, charter, apart),
        "pooled": unprotected(make_task, charter, {"all": together}),
    }
    print("incidents:", [(i.round, i.labels, i.outcome) for i in federation.history.incidents])
    return {method: scores(list(learners.values()), model) for method, model in models.items()}


def main(name, seeds, *settings):
    logging.disable(logging.WARNING)
    results = []
    for seed in map(int, seeds.split(",")):
        tables = {"run": {"seed": seed}}
        for setting in settings:
            table, _, rest = setting.partition(".")
            tables.setdefault(table, {}).update([rest.split("=")])
        with tempfile.TemporaryDirectory() as folder:
            results.append(compare(name, tables, Path(folder)))
        print(f"seed {seed}: {json.dumps(results[-1])}", flush=True)
    for method, figures in results[0].items():
        means = (f"{key} {mean(r[method][key] for r in results):.4f}" for key in figures)
        print(f"{method}: {', '.join(means)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
