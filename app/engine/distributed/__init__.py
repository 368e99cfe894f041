"""An engine of several ranks. Rank 0 leads: it alone schedules, samples and reads a clock. The others follow orders."""
