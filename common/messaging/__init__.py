"""Messages, topics, the signed envelope, credentials, TLS and the MQTT client."""
