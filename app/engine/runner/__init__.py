"""The model runner: all that carries out a `SchedulerOutput` on the device."""
