"""Trains the two towers together, and then the ranker, each on its features as they were at each impression."""

import pandas as pd
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from featurectl import FeatureStore


def network(inputs, outputs):
    return torch.nn.Sequential(torch.nn.Linear(inputs, 32), torch.nn.ReLU(), torch.nn.Linear(32, outputs))


def train(store, spine, services, width, logits):
    """One network for each service, under its name. `logits` makes a click's odds of their outputs."""
    sets = [store.get_historical_features(service, spine, time="shown_at") for service in services]
    encodings, inputs = [], []
    for service, training in zip(services, sets, strict=True):
        outputs = training.columns.drop(spine.columns)
        encodings.append(store.fit_encoding(service, training, columns=outputs, fill=0, scale=True))
        inputs += store.to_tensors(service, training, encoding=encodings[-1])
    networks = torch.nn.ModuleList(network(encoding.width, width) for encoding in encodings)
    optimizer, clicked = torch.optim.Adam(networks.parameters(), 0.01), torch.tensor(spine["clicked"].values).float()
    for _ in range(300):
        rows = torch.randint(len(spine), (512,))
        outputs = [one(given[rows]) for one, given in zip(networks, inputs, strict=True)]
        loss = binary_cross_entropy_with_logits(logits(*outputs), clicked[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    for service, one, training, encoding in zip(services, networks, sets, encodings, strict=True):
        model = store.register_model(service, one, service, training, encoding=encoding)
        store.promote_model(service, model.version)
        print(f"Trained {model}, to a loss of {loss.item():.2f}.")


torch.manual_seed(0)
impressions = pd.read_parquet("impressions.parquet", columns=["user_id", "item_id", "shown_at", "clicked"])
# The later half, which has the earlier as its history.
later = impressions[impressions["shown_at"] > impressions["shown_at"].median()]
with FeatureStore(".") as shop:
    train(shop, later, ["user_tower", "item_tower"], 16, lambda user, item: (user * item).sum(1))
    train(shop, later, ["ranking"], 1, lambda score: score[:, 0])
