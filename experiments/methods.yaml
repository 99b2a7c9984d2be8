# Ablations of the default job, one setting at a time, on the split of skewed.yaml, at ε = 1 with default tuning.
#   ids-server simulate experiments/methods.yaml --data CICIDS2017.csv
columns: all
divide_by: 66
pretraining: {retimed: 1}
labels:
  BENIGN:
    nodes: [72843, 92915, 167686, 283074, 191886, 88932, 109028, 56653, 99977, 56581]
    weight: 295665
    public: 4000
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
  DoS GoldenEye: {public: 2000}
  DoS slowloris: {public: 500}
  DoS Slowhttptest: {public: 500}
seeds: 5
arms:
  default: {}
  10 rounds: {job: {rounds: 10}}
  50 rounds: {job: {rounds: 50}}
  fedavg: {job: {method: fedavg}}
  fedprox: {job: {method: fedprox}}
  fedgeomed+: {job: {method: fedgeomed+}}
  fedcomed+: {job: {method: fedcomed+, tuning: {rho: 0.05}}}
  plain: {job: {server_rule: plain}}
  momentum: {job: {server_rule: momentum}}
  adaptive clipping: {job: {privacy: {clipping: adaptive}}}
  half by sampling: {job: {selection: {by: sampling, share: 0.5}}}
  half by balance: {job: {selection: {by: balance, share: 0.5}}}
