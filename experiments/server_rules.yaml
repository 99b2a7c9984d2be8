# Server optimizers at ε = 0.1, on the split of skewed.yaml. Each arm had the same search, from the values under `job`:
#   python -m experiments.tune experiments/server_rules.yaml CICIDS2017.csv server_rate row_clip ridge averaging \
#     momentum bias rehearsal public_rate benign_weight printed_noise
#   ids-server simulate experiments/server_rules.yaml --data CICIDS2017.csv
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
seeds: 10
job:
  privacy: {epsilon: 0.1}
  tuning: {ridge: 0.03, bias: 2, row_clip: 0.3, server_rate: 0.1, momentum: 0.5, averaging: 3, rehearsal: 0.1, public_rate: 3}
arms:
  denoised-adam: # the defaults, except `ridge`, whose default of 0.2 is tuned for a gateway's columns
    job: {tuning: {ridge: 0.27, averaging: 27, momentum: 0.17, rehearsal: 0.3}}
  adam:
    job:
      server_rule: adam
      tuning: {server_rate: 0.033, row_clip: 2.7, ridge: 0.09, averaging: 1, rehearsal: 0}
  adam with public rows:
    job:
      server_rule: adam
      tuning: {row_clip: 0.058, ridge: 0.27, averaging: 45, momentum: 0.057, rehearsal: 0.3, public_steps: 3}
  adam-printed:
    job:
      server_rule: adam-printed
      tuning: {server_rate: 0.033, row_clip: 2.7, ridge: 0.09, averaging: 0.58, momentum: 0.29, rehearsal: 0}
