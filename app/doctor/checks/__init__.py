"""Each kernel against its torch reference, on random operands. `loramux doctor` and the tests both run these."""
