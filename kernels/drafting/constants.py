"""The numbers that the sources of draft tokens (`app/engine/spec_decode/`) share with their kernel."""

SUREST = 0.99  # the highest odds of a source that can be wrong
FORCED_ODDS = 0.9999  # of what a grammar forces, so that it outvotes every other source

# The odds that a copied token is right, by the length of the n-gram that it follows, until a sequence shows its own.
FIRST_ODDS = (0.0, 0.25, 0.5, 0.7, 0.85)
LONGEST_NGRAM = len(FIRST_ODDS) - 1
LEARNING = 1 / 8  # how far each outcome moves those odds
NEARBY = 4096  # tokens that are searched in the middle of a draft

LENGTHS = 1, 2, 3, 5, 8, 16  # of the contexts that a memory counts a token under: the tokens just before it
LONGEST_CONTEXT = LENGTHS[-1]
DOUBT = 2.0  # a context that has come this often counts as much as all the shorter ones
CHECK, FIRST, SECOND, COUNTS = range(WORDS := 4)  # the words of a memory's slot. COUNTS has bytes: all, first, second
BENEFIT = 4.0  # right guesses of its memory that each sequence is credited with at first
FADING = 7 / 8  # what is left of that record after each further token
