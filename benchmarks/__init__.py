"""Speed and memory, measured beside other tools."""
