"""Three jobs for adapters, as generators of questions with their answers. All of it is model-labelled."""

import json
import random
import tomllib
from pathlib import Path
from types import SimpleNamespace

UNSEEN = tomllib.loads(Path(__file__).with_name("unseen.toml").read_text())
WORDS = SimpleNamespace(**tomllib.loads(Path(__file__).with_name("phrases.toml").read_text()))


def full_name(rng):
    return f"{rng.choice(WORDS.first)} {rng.choice(WORDS.last)}"


def extraction(rng):
    """An order in a note, as JSON. A note may leave out the city, the price and the date."""
    name, thing, count = full_name(rng), rng.choice(WORDS.things), rng.randint(2, 60)
    order = {"customer": name, "item": thing, "quantity": count, "price": None, "city": None, "due": None}
    details = []
    if rng.random() < 0.7:
        order["price"] = rng.choice([rng.randint(5, 400), rng.randint(500, 9999) / 100])
        details.append(rng.choice(WORDS.prices).format(order["price"]))
    if rng.random() < 0.75:
        order["city"] = rng.choice(WORDS.cities)
        details.append(rng.choice(WORDS.places).format(order["city"]))
    if rng.random() < 0.6:
        month, day = rng.choice(WORDS.months), rng.randint(1, 28)
        order["due"] = f"{month} {day}"
        details.append(rng.choice(WORDS.dates).format(month=month, day=day))
    rng.shuffle(details)
    order["urgent"] = rng.random() < 0.3
    note = rng.choice(WORDS.orders).format(name=name, thing=thing, count=count) + "".join(details)
    return f"{note}.{rng.choice(WORDS.rushed if order['urgent'] else WORDS.calm)}", json.dumps(order)


JOINS = {
    "orders": "orders o",
    "customers": "orders o JOIN customers c ON c.id = o.customer_id",
    "products": "orders o JOIN products p ON p.id = o.product_id",
    "both": "orders o JOIN customers c ON c.id = o.customer_id JOIN products p ON p.id = o.product_id",
}
MEASURES = [
    (["How many orders", "Count the orders", "Number of orders"], "COUNT(*)"),
    (["Total revenue", "What are the sales", "Sum of order totals"], "SUM(o.total)"),
    (["Average order value", "What is the mean order total"], "AVG(o.total)"),
    (["Largest order", "What is the biggest order"], "MAX(o.total)"),
    (["How many units sold", "Total quantity"], "SUM(o.quantity)"),
    (["How many different buyers", "Count distinct customers"], "COUNT(DISTINCT o.customer_id)"),
    (["List the orders", "Show orders", "Find all orders"], "o.id, o.total"),
]
GROUPS = {"city": "c.city", "customer": "c.name", "product": "p.name", "category": "p.category", "status": "o.status"}


def conditions(rng):
    """Some conditions of a query, in words and in SQL."""
    city, thing, name = rng.choice(WORDS.cities), rng.choice(WORDS.things), full_name(rng)
    amount, year, units = rng.randint(2, 190) * 5, rng.randint(2015, 2025), rng.randint(2, 30)
    status = rng.choice(["shipped", "pending", "cancelled", "returned", "paid"])
    category = rng.choice(["kitchen", "garden", "toys", "office", "sports", "audio", "travel"])
    every = [
        ([f"in {city}", f"from customers in {city}"], f"c.city = '{city}'"),
        ([f"for the {thing}", f"of {thing}s"], f"p.name = '{thing}'"),
        ([f"by {name}", f"placed by {name}"], f"c.name = '{name}'"),
        rng.choice(
            [
                ([f"over ${amount}", f"above {amount}"], f"o.total > {amount}"),
                ([f"under ${amount}"], f"o.total < {amount}"),
            ]
        ),
        rng.choice([([f"in {year}", f"during {year}"], f"o.year = {year}"), ([f"since {year}"], f"o.year >= {year}")]),
        ([f"that are {status}", f"with status {status}"], f"o.status = '{status}'"),
        ([f"in the {category} category", f"for {category} products"], f"p.category = '{category}'"),
        ([f"with at least {units} units"], f"o.quantity >= {units}"),
    ]
    return [(rng.choice(words), sql) for words, sql in rng.sample(every, rng.choice([1, 1, 2, 2, 3]))]


def sql(rng):
    """A question about a shop's three tables, as a query."""
    (openings, measure), chosen = rng.choice(MEASURES), conditions(rng)
    question = " ".join([rng.choice(openings), *(words for words, _ in chosen)])
    columns, rest = measure, " AND ".join(condition for _, condition in chosen)
    if "(" in measure and rng.random() < 0.5:
        word, column = rng.choice(list(GROUPS.items()))
        question += rng.choice([" per ", " for each ", ", by "]) + word
        columns, rest = f"{column}, {measure}", f"{rest} GROUP BY {column}"
        if rng.random() < 0.4:
            top = rng.randint(3, 20)
            question, rest = f"{question}, top {top}", f"{rest} ORDER BY 2 DESC LIMIT {top}"
    elif "(" not in measure and rng.random() < 0.5:
        question, rest = f"{question}, newest first", f"{rest} ORDER BY o.created_at DESC"
    needed = [table for table in ("customers", "products") if f" {table[0]}." in f" {columns} {rest}"]
    tables = JOINS["both" if len(needed) == 2 else (*needed, "orders")[0]]
    return question + rng.choice(["?", ".", ""]), f"SELECT {columns} FROM {tables} WHERE {rest};"


def support(rng):
    """A customer's message, and an agent's reply."""
    (questions, answers), (thing, other) = rng.choice(WORDS.tickets).values(), rng.sample(WORDS.things, 2)
    slots = {"thing": thing, "other": other, "city": rng.choice(WORDS.cities), "day": rng.choice(WORDS.days)}
    slots |= {"n": rng.randint(3, 25), "amount": rng.randint(12, 480)}
    question, answer = rng.choice(questions), rng.choice(answers)
    question, opening = rng.choice(WORDS.greetings) + question.format(**slots), "Hello,"
    if rng.random() < 0.4:
        question += f" Order {rng.randint(10000, 99999)}."
    if rng.random() < 0.7:
        name = rng.choice(WORDS.first)
        question, opening = question + rng.choice([" - ", " Thanks, ", " Regards, "]) + name, f"Hi {name},"
    thanks = rng.choice([" thanks for writing.", " thank you for getting in touch.", " thanks for letting us know."])
    return question, f"{opening}{thanks} {answer.format(**slots)} {rng.choice(WORDS.closings)}".strip()


JOBS = {"extraction": extraction, "sql": sql, "support": support}
SYSTEM = {"extraction": "Extract JSON.", "sql": "Write SQL.", "support": "Reply kindly."}


def chat(job, question):
    return [{"role": "system", "content": SYSTEM[job]}, {"role": "user", "content": question}]


def turns(job, count):
    """So many questions with their answers. No two questions are the same, and more of them begin as fewer do."""
    rng, found = random.Random(job), {}
    while len(found) < count:
        found.setdefault(*JOBS[job](rng))
    return list(found.items())
