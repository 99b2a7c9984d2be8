"""Frame and packet records, addresses, and the link, IP and transport decoders."""
