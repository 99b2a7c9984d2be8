"""The gateway: live capture, the flow store, the ledger, the trainer and `ids-agent`."""
