# The airport paper's federation: 10 clients with the same mix, 50 rounds, ε = 0.1. Its baseline, dp-fedavg, has server
# momentum and adaptive clipping. Each arm had the same search, from the defaults for its optimizer and budget:
#   python -m experiments.tune experiments/paper_a_cicids2017.yaml CICIDS2017.csv \
#     server_rate update_clip row_clip ridge averaging --tries 10 --seeds 1
#   ids-server simulate experiments/paper_a_cicids2017.yaml --data CICIDS2017.csv
columns: all
labels:
  BENIGN: {nodes: [1850, 1850, 1850, 1850, 1850, 1850, 1850, 1850, 1850, 1850], weight: 295665, public: 3000}
  DDoS: {nodes: [195, 195, 195, 195, 195, 195, 195, 195, 195, 195], weight: 25605}
  DoS Hulk: {nodes: [350, 350, 350, 350, 350, 350, 350, 350, 350, 350], weight: 46025, unanswered: 0.28}
  PortScan: {nodes: [240, 240, 240, 240, 240, 240, 240, 240, 240, 240], weight: 31761}
  DoS GoldenEye: {public: 400}
  DoS slowloris: {public: 200}
  DoS Slowhttptest: {public: 200}
seeds: 3
job: {rounds: 50, privacy: {epsilon: 0.1}}
arms:
  denoised-adam:
    job:
      tuning: {server_rate: 0.0632, row_clip: 0.1, ridge: 0.09, averaging: 45}
  adam:
    job:
      server_rule: adam
      tuning: {server_rate: 0.0632, row_clip: 0.1, ridge: 0.27, averaging: 45, rehearsal: 0}
  adam with public rows:
    job:
      server_rule: adam
      tuning: {server_rate: 0.0632, row_clip: 0.3, ridge: 0.03, averaging: 45, public_steps: 3}
  adam-printed:
    job:
      server_rule: adam-printed
      tuning: {server_rate: 0.0632, row_clip: 0.1, ridge: 0.27, averaging: 45, rehearsal: 0}
  dp-fedavg:
    job:
      method: fedavg
      server_rule: momentum
      privacy: {clipping: adaptive}
      tuning: {server_rate: 0.76, row_clip: 0.3, ridge: 0.27, averaging: 45, rehearsal: 0}
  no noise:
    job:
      privacy: {epsilon: none}
      tuning: {server_rate: 0.19, row_clip: 54, ridge: 0.0004, averaging: 10, batch: null}
  denoised-adam, ε = 0.3:
    job:
      privacy: {epsilon: 0.3}
      tuning: {server_rate: 0.0767, row_clip: 0.742, ridge: 0.00077, averaging: 10.2}
  adam, ε = 0.3:
    job:
      server_rule: adam
      privacy: {epsilon: 0.3}
      tuning: {server_rate: 0.0767, row_clip: 0.742, ridge: 0.061, averaging: 31, rehearsal: 0}
  denoised-adam, ε = 1:
    job:
      privacy: {epsilon: 1}
      tuning: {server_rate: 0.28, row_clip: 0.22, ridge: 0.0004, averaging: 3.5}
  adam, ε = 1:
    job:
      server_rule: adam
      privacy: {epsilon: 1}
      tuning: {server_rate: 0.032, row_clip: 6, ridge: 0.011, averaging: 3.5, rehearsal: 0}
  gateway unit, denoised-adam:
    job:
      privacy: {unit: gateway}
      tuning: {server_rate: 0.19, update_clip: 13, row_clip: 0.3, ridge: 0.27, averaging: 27}
  gateway unit, adam:
    job:
      server_rule: adam
      privacy: {unit: gateway}
      tuning: {server_rate: 0.021, update_clip: 0.017, row_clip: 0.3, ridge: 0.27, averaging: 27, rehearsal: 0}
  gateway unit, dp-fedavg:
    job:
      method: fedavg
      server_rule: momentum
      privacy: {unit: gateway, clipping: adaptive}
      tuning: {server_rate: 0.001, update_clip: 0.45, row_clip: 0.9, ridge: 0.27, averaging: 27, rehearsal: 0}
  gateway unit, denoised-adam, ε = 30:
    job:
      privacy: {unit: gateway, epsilon: 30}
      tuning: {server_rate: 0.0949, update_clip: 0.057, row_clip: 6, ridge: 0.011, averaging: 3.5}
