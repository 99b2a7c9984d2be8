"""Job configuration, hyperparameters, round payloads and Fed+. This package does not import torch."""
