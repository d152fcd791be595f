"""What the PMAM authors' implementation computes under its published settings.

expected.npz has samples of its outputs, for the weights and inputs of weights.py. rates.tsv has each of its
parameters' learning rate in each phase: 0 if the parameter is frozen, and - if that phase's network lacks it.
"""
