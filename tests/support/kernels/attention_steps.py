"""Random steps for the tests of attention."""


def random_sequences(rng, count, longest, most_new=40):
    """As `paged_step` takes them: of uneven lengths, on a random tree of prefixes, some with several new tokens."""
    tree, sequences = [[]], []
    for _ in range(rng.randint(0, 5)):
        parent = rng.choice(tree)
        tree.append([*parent, min(max(parent, default=0) + rng.randint(1, longest // 2), longest - 70)])
    for _ in range(count):
        ends, new = rng.choice(tree), rng.choice([1, 1, 1, rng.randint(2, 5), rng.randint(2, most_new)])
        start = max(ends, default=0)
        sequences.append((new, new + rng.choice([start, start + 17, rng.randint(start, longest - new)]), *ends))
    return sequences
