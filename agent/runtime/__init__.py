"""The service's main thread: the capture loops, the work on each batch of packets, and the status file's writer."""
