"""An engine of several ranks. Rank 0, the driver, alone schedules, samples and reads a clock. Workers follow orders."""
