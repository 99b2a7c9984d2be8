"""The aggregate detector, which classifies the statistics of each source, target, and source and service.

`engine` is the compiled loop over `table`, `counters`, `features`, `thresholds` and `classifier`. `detector` turns its
detections into alerts: `attribution` selects an attack's flows, and `tracking` counts them toward an incident.
"""
