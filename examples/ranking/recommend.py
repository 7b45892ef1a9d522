"""Ranks for one user, and again after each of two pushes."""

from datetime import UTC, datetime

from featurectl import FeatureStore

USER = 7


def recommend(store, why):
    ranked = store.rank(
        "ranking",
        {"user_id": USER},
        index="catalog",
        embedding="user_tower",
        where="items.price < 100 and not contains(habits.clicked, item_id)",
        candidates=200,
        k=20,
    )
    items = ranked.table["item_id"].to_pylist()
    print(f"{why}: {items}")
    print("  " + ", ".join(f"{stage} {seconds * 1e3:.1f} ms" for stage, seconds in ranked.seconds.items()))
    return items


def click(store, users, item):
    [listed] = store.get_online_features("item_card", {"item_id": item}).to_pylist()
    event = {"item_id": item, "category": listed["items__category"], "style": listed["items__style"], "clicked": True}
    store.push("impressions", [event | {"user_id": user, "shown_at": datetime.now(UTC)} for user in users])


with FeatureStore(".", collocate=["items", "engagement"]) as shop:
    first = recommend(shop, "At first")
    click(shop, [USER], first[0])
    second = recommend(shop, f"After user {USER} clicks item {first[0]}")
    click(shop, range(100, 110), second[-1])
    third = recommend(shop, f"After 10 others click item {second[-1]}")
