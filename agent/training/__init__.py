"""The client side of federated rounds, and the trainer subprocess."""
