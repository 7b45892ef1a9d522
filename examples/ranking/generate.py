"""Generates a shop's items, and a week of what its users were shown and clicked. None of it is real.

A user clicks what suits a hidden taste, and some items have a hidden appeal to everyone.
"""

import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd

ITEMS = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
USERS, IMPRESSIONS = ITEMS // 5, 30 * ITEMS
CATEGORIES = np.array(["books", "garden", "kitchen", "music", "shoes", "sports", "tools", "toys"])

random, now = np.random.default_rng(0), datetime.now(UTC)
styles = random.normal(size=(ITEMS, 8)).astype(np.float32)
categories, prices = CATEGORIES[styles.argmax(1)], random.lognormal(3, 0.7, ITEMS).round(2)
appeal, tastes = random.normal(size=ITEMS), random.normal(size=(USERS, 8))

listings = {"item_id": range(ITEMS), "category": categories, "price": prices, "style": list(styles)}
pd.DataFrame(listings | {"listed_at": now - timedelta(days=8)}).to_parquet("listings.parquet")
pd.DataFrame({"item_id": range(ITEMS), "embedded_at": now}).to_parquet("to_embed.parquet")

users, items = random.integers(0, USERS, IMPRESSIONS), random.integers(0, ITEMS, IMPRESSIONS)
liking = 0.6 * (tastes[users] * styles[items]).sum(1) + 1.5 * appeal[items] - 1.5
impressions = {
    "user_id": users,
    "item_id": items,
    "category": categories[items],
    "style": list(styles[items]),
    "clicked": random.logistic(size=IMPRESSIONS) < liking,
    "shown_at": now - pd.to_timedelta(random.integers(1, 7 * 86_400, IMPRESSIONS), "s"),
}
pd.DataFrame(impressions).to_parquet("impressions.parquet")
print(f"Generated {ITEMS:,} items, {USERS:,} users and {IMPRESSIONS:,} impressions.")
