"""The server side of a federated job. Nothing in this package performs I/O or reads a clock.

`job.FederatedJob` is the entry point. It runs a sequence of phases (`phases`). The training phase is the round state
machine (`round_state`), which delegates client selection to `client_sampling` and all model arithmetic to `strategy`.
"""
