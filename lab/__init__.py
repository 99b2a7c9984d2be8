"""The traffic lab, a development tool that records labeled captures. See docs/lab.md."""
