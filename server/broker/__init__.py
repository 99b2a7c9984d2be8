"""MQTT brokers: Mosquitto's configuration and the embedded broker."""
