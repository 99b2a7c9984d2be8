"""The incident event dispatcher and its sinks: the EVE log and the webhook."""
