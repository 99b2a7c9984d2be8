"""What gateways and the SOC share. Imports neither `agent` nor `server`."""
