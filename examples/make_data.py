"""Writes the made-up tables that the manual uses, into the current folder."""

import numpy as np
import pandas as pd

random = np.random.default_rng(0)


def customers(rows: int) -> pd.DataFrame:
    """New customers on monthly contracts leave most often. `gender` has no effect."""
    contract = random.choice(["Monthly", "One year", "Two years"], rows, p=[0.55, 0.25, 0.2])
    tenure, bill = random.integers(1, 73, rows), random.uniform(20, 120, rows).round(2)
    calls = random.poisson(1 + bill / 60)
    odds = np.exp(-2.4 + 2.2 * (contract == "Monthly") - tenure / 20 + bill / 90 + calls / 4)
    return pd.DataFrame(
        {
            "customer_id": random.permutation(rows) + 10_000,
            "tenure": tenure,
            "contract": contract,
            "bill": bill,
            "calls": calls,
            "gender": random.choice(["F", "M"], rows),
            "churn": np.where(random.random(rows) < odds / (1 + odds), "Yes", "No"),
        }
    )


def houses(rows: int) -> pd.DataFrame:
    """Larger houses cost more, vary more in price, and get fewer offers."""
    area, town = random.uniform(30, 200, rows).round(), random.choice(["North", "South"], rows)
    garden = random.random(rows) < 0.5
    log_price = 11 + area / 100 + 0.5 * (town == "North") + 0.2 * garden
    return pd.DataFrame(
        {
            "area": area,
            "town": town,
            "garden": np.where(garden, "yes", "no"),
            "sold": np.datetime64("2020-01-01") + random.integers(0, 1000, rows),
            "price": np.exp(log_price + random.normal(0, 0.1, rows)).round(-2),
            "offers": random.poisson(random.gamma(3, np.exp(1.5 - area / 100 + 0.5 * garden) / 3)),
        }
    )


def sales(shops: int) -> pd.DataFrame:
    """Seven years of growing, seasonal sales. A promotion lifts them by a quarter."""
    months, size = np.arange(84), random.lognormal(5, 0.6, (shops, 1))
    promotion = random.random((shops, 84)) < 0.2
    season = 0.25 * np.sin((months - random.integers(0, 3, (shops, 1))) * np.pi / 6)
    trend = random.normal(0.003, 0.015, (shops, 84)).cumsum(axis=1)
    return pd.DataFrame(
        {
            "shop": np.repeat([f"shop {number + 1}" for number in range(shops)], 84),
            "month": np.tile(np.datetime64("2018-01") + months, shops).astype(str),
            "promotion": promotion.ravel().astype(int),
            "units": random.poisson(size * np.exp(season + trend) * 1.25**promotion).ravel(),
        }
    )


def messages(rows: int) -> pd.DataFrame:
    """Each team has requests of its own. One message in ten is too vague to tell."""
    requests = {
        "billing": "I was charged twice|the invoice is wrong|I want a refund|my payment failed",
        "shipping": "my parcel is late|the box came damaged|where is my delivery|tracking is stuck",
        "account": "I forgot my password|my login is locked|change my email|delete my profile",
        "returns": "the size is too small|send a return label|can I exchange it|it does not fit",
    }
    vague = "something is wrong|I have a problem|nothing works|I need help"
    before = "Hi,|Hello,|Good morning,|Sorry, but|Once again|Since Monday|Dear team,|Urgent:"
    after = "Thanks|Please help|Call me back|This is the second time|Any news?|It is for a gift"
    teams = random.choice(list(requests), rows)
    parts = ((before, vague if random.random() < 0.1 else requests[x], after) for x in teams)
    texts = ["{} {}. {}".format(*(random.choice(x.split("|")) for x in each)) for each in parts]
    orders = random.integers(1000, 10_000, rows)
    texts = [f"{text} (order {order})" for text, order in zip(texts, orders, strict=True)]
    return pd.DataFrame({"message": texts, "team": teams})


customers(2000).to_csv("customers.csv", index=False)
customers(500).drop(columns="churn").to_csv("new_customers.csv", index=False)
customers(500).drop(columns="churn").eval("tenure = tenure * 30").to_csv("days.csv", index=False)
houses(1500).to_csv("houses.csv", index=False)
houses(500).to_csv("new_houses.csv", index=False)
sales(40).to_csv("sales.csv", index=False)
messages(2000).to_csv("messages.csv", index=False)
