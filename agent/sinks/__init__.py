"""Outputs of the gateway service: the incident journal writer, the EVE log and the flow log."""
