"""Readers of pcap and pcapng files."""
