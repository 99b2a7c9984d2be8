"""Federated experiments in one process, which run the service's own job and training code without a broker."""
