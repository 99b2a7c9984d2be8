"""The gateway's connection to its SOC: enrollment, the client thread, heartbeats and incident reports."""
