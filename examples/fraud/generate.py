"""Writes a month of generated card payments, with generated fraud, to the current folder. None of it is real.

`payments.jsonl` has the events, as nested JSON. `spine.jsonl` has a request and a label for each payment.
"""

import json
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

CARDS, MERCHANTS, DAYS = 500, 200, 30
START = datetime(2025, 3, 1, tzinfo=UTC)
COUNTRIES = ["NO", "BR", "IN", "US", "KE"]
CATEGORIES = ["food", "fuel", "travel", "electronics"]
pick = random.Random(0)


def new_merchant(number):
    category = pick.choice(CATEGORIES)
    embedding = [round((category == one) + pick.gauss(0, 0.2), 3) for one in CATEGORIES]
    return {"id": f"m{number}", "country": pick.choice(COUNTRIES), "category": category, "embedding": embedding}


def payments_of(card, merchants):
    """A holder keeps to a few shops at home. A thief tries the card with small sums, and then spends."""
    favourites = pick.sample([one for one in merchants if one["country"] == card["country"]], 6)
    size = pick.uniform(6.5, 8.5)
    for _ in range(pick.randint(10, 70)):
        merchant = pick.choice(favourites if pick.random() < 0.9 else merchants)
        yield pick.uniform(0, DAYS * 86_400), merchant, pick.lognormvariate(size, 0.8), False
    if pick.random() < 0.15:
        second = pick.uniform(5 * 86_400, DAYS * 86_400)
        for number in range(pick.randint(3, 9)):
            second += pick.expovariate(1 / 240)
            yield second, pick.choice(merchants), pick.lognormvariate(5 if number < 2 else 9.5, 0.7), True


if __name__ == "__main__":
    merchants = list(map(new_merchant, range(MERCHANTS)))
    cards = [{"id": f"card-{number:04}", "country": pick.choice(COUNTRIES)} for number in range(CARDS)]
    made = sorted(((*one, card) for card in cards for one in payments_of(card, merchants)), key=lambda one: one[0])
    with Path("payments.jsonl").open("w") as events, Path("spine.jsonl").open("w") as spine:
        for number, (second, merchant, cents, is_fraud, card) in enumerate(made):
            time, cents = (START + timedelta(seconds=round(second))).isoformat(), round(cents)
            event = {"payment_id": f"p{number}", "card": card, "merchant": merchant, "cents": cents, "paid_at": time}
            keys = {"card_id": card["id"], "merchant_id": merchant["id"], "asked_at": time, "fraud": is_fraud}
            inputs = {name: merchant[name] for name in ("country", "category")}
            print(json.dumps(event), file=events)
            print(json.dumps(keys | inputs | {"amount": cents / 100, "taste": merchant["embedding"]}), file=spine)
    print(f"Generated {len(made):,} payments, of which {sum(one[3] for one in made)} are fraud.")
