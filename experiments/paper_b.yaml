# Elnakib et al.'s first scenario on their MLP, with no noise. A schedule is local epochs × rounds of Fed+.
# Every arm runs 200 epochs. Fed+, centralised and isolated each tried the rates 0.1, 0.3 and 0.9 for 20 epochs, and
# each did a little better on validation rows at 0.9 than at 0.3. But 0.9 diverges in a whole run, so all take 0.3.
#   ids-server simulate experiments/paper_b.yaml --data CICIDS2017.csv
columns: all
divide_by: 66
labels:
  BENIGN:
    nodes: [72843, 92915, 167686, 283074, 191886, 88932, 109028, 56653, 99977, 56581]
    weight: 295665
    public: 1000
  DDoS:
    nodes: [50532, 0, 7215, 0, 0, 12300, 3541, 31233, 16135, 7071]
    weight: 25605
  DoS Hulk:
    nodes: [12378, 45510, 0, 23056, 15366, 0, 8492, 49094, 67232, 9945]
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
  10 × 20: {job: {rounds: 20, tuning: {epochs: 10}}}
  8 × 25: {job: {rounds: 25, tuning: {epochs: 8}}}
  5 × 40: {job: {rounds: 40, tuning: {epochs: 5}}}
  4 × 50: {job: {rounds: 50, tuning: {epochs: 4}}}
  2 × 100: {job: {rounds: 100, tuning: {epochs: 2}}}
  centralised: {training: centralised, job: {method: fedavg}}
  isolated: {training: isolated, job: {method: fedavg}}
