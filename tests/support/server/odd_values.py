"""JSON values that no field expects."""

ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1,
    2,
    1e-300,
    0.5,
    1000,
    2**31,
    2**63,
    10**30,
    "",
    "a",
    "\0",
    [],
    [0],
    [[1]],
    ["a"],
    {},
]
