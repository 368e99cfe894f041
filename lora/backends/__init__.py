"""The ways to apply a step's adapters. Each turns the step's runs of rows into the decoder's joints."""
