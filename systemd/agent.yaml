# A gateway's settings, for /etc/fedids/agent.yaml. Each commented line shows a default or an example.

# The capture interface. Default: the interface of the default route.
#interface: eth1
#filter: not port 22

# Allowlist: flows from `source` raise no incident, optionally only those to `target` and `port`.
#allow:
#  - source: 10.0.5.7
#  - {source: 10.0.6.0/24, target: 10.0.9.1, port: 502}

# Addresses in incident reports to the SOC: pseudonyms, plain or hidden. The value `nothing` disables reports.
#share: pseudonyms

# Whether to participate in federated training, and whether the SOC's verdicts may label flows here.
#train: true
#verdicts: true

# The lifetime privacy budget of each stored flow. A job may use less, never more.
#privacy:
#  epsilon: 1
#  delta: 1e-5

# Flow store limits, at about 400 bytes per flow: labeled flows, and recent flows that can still be labeled.
#store:
#  max_flows: 1000000
#  recent_flows: 500000

# The listen address for Prometheus metrics, or off.
#metrics: 127.0.0.1:9471

# A CSV log of every finished flow.
#flow_log: /var/lib/fedids-agent/flows.csv

state_dir: /var/lib/fedids-agent
