# Elnakib et al.'s second scenario, in which four nodes are less balanced than in paper_b.yaml.
# Its settings are those of that file. Pooled, the rows are nearly the same, so there is no centralised arm.
#   ids-server simulate experiments/paper_b_second.yaml --data CICIDS2017.csv
columns: all
divide_by: 66
labels:
  BENIGN:
    nodes: [72843, 92915, 194817, 283074, 191886, 154511, 200225, 56653, 99977, 132540]
    weight: 295665
    public: 1000
  DDoS:
    nodes: [50532, 0, 7215, 0, 0, 12300, 0, 31233, 16135, 7071]
    weight: 25605
  DoS Hulk:
    nodes: [12378, 45510, 0, 23056, 15366, 0, 4421, 49094, 67232, 14016]
    weight: 46025
    unanswered: 0.28
  PortScan:
    nodes: [10428, 61374, 30429, 24650, 0, 0, 0, 32049, 0, 0]
    weight: 31761
network: mlp
seeds: 2
job:
  privacy: {epsilon: none}
  server_rule: plain
  rounds: 20
  tuning: # plain SGD, without the fedids extensions
    {layers: dense, ridge: null, bias: 1, row_clip: 10000, batch: 512, local_rate: 0.3, epochs: 10, pull: 0.01,
     server_rate: 1, cap: null, rehearsal: 0, averaging: null}
arms:
  10 × 20: {}
  isolated: {training: isolated, job: {method: fedavg}}
