"""The SOC: pre-training, aggregation, rounds, the simulator and `ids-server`."""
