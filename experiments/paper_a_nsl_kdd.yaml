# The airport paper's federation: 10 clients with the same mix, 50 rounds, ε = 0.1. Its baseline, dp-fedavg, has server
# momentum and adaptive clipping. Each arm had the same search, from the defaults for its optimizer and budget:
#   python -m experiments.tune experiments/paper_a_nsl_kdd.yaml KDDTrain+.txt \
#     server_rate update_clip row_clip ridge averaging --tries 10 --seeds 1
#   ids-server simulate experiments/paper_a_nsl_kdd.yaml --data KDDTrain+.txt
labels: # in the proportions of KDDTrain+, from which the test rows come too
  benign: {nodes: [1600, 1600, 1600, 1600, 1600, 1600, 1600, 1600, 1600, 1600], weight: 67343, public: 2000}
  dos: {nodes: [1090, 1090, 1090, 1090, 1090, 1090, 1090, 1090, 1090, 1090], weight: 45927}
  probe: {nodes: [280, 280, 280, 280, 280, 280, 280, 280, 280, 280], weight: 11656}
  r2l: {nodes: [24, 24, 24, 24, 24, 24, 24, 24, 24, 24], weight: 995}
  u2r: {nodes: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1], weight: 52}
seeds: 3
job: {rounds: 50, privacy: {epsilon: 0.1}}
arms:
  denoised-adam:
    job:
      tuning: {server_rate: 0.036, row_clip: 0.3, ridge: 0.81, averaging: 45}
  adam:
    job:
      server_rule: adam
      tuning: {server_rate: 0.021, row_clip: 8.1, ridge: 7.2, averaging: 27, rehearsal: 0}
  adam with public rows:
    job:
      server_rule: adam
      tuning: {server_rate: 0.036, row_clip: 0.3, ridge: 0.81, averaging: 45, public_steps: 3}
  adam-printed:
    job:
      server_rule: adam-printed
      tuning: {server_rate: 0.021, row_clip: 8.1, ridge: 7.2, averaging: 27, rehearsal: 0}
  dp-fedavg:
    job:
      method: fedavg
      server_rule: momentum
      privacy: {clipping: adaptive}
      tuning: {server_rate: 0.15, row_clip: 0.3, ridge: 0.27, averaging: 27, rehearsal: 0}
  no noise:
    job:
      privacy: {epsilon: none}
      tuning: {server_rate: 0.19, row_clip: 2, ridge: 0.0036, averaging: 45, batch: null}
  denoised-adam, ε = 0.3:
    job:
      privacy: {epsilon: 0.3}
      tuning: {server_rate: 0.026, row_clip: 0.25, ridge: 0.061, averaging: 45}
  adam, ε = 0.3:
    job:
      server_rule: adam
      privacy: {epsilon: 0.3}
      tuning: {server_rate: 0.0767, row_clip: 0.25, ridge: 4.8, averaging: 10.2, rehearsal: 0}
  denoised-adam, ε = 1:
    job:
      privacy: {epsilon: 1}
      tuning: {server_rate: 0.032, row_clip: 0.67, ridge: 0.0012, averaging: 3.5}
  adam, ε = 1:
    job:
      server_rule: adam
      privacy: {epsilon: 1}
      tuning: {server_rate: 0.0949, row_clip: 18, ridge: 0.0036, averaging: 1.2, rehearsal: 0}
  gateway unit, denoised-adam:
    job:
      privacy: {unit: gateway}
      tuning: {server_rate: 0.19, update_clip: 0.0019, row_clip: 0.3, ridge: 0.27, averaging: 27}
  gateway unit, adam:
    job:
      server_rule: adam
      privacy: {unit: gateway}
      tuning: {server_rate: 0.007, update_clip: 0.0019, row_clip: 0.3, ridge: 0.27, averaging: 27, rehearsal: 0}
  gateway unit, dp-fedavg:
    job:
      method: fedavg
      server_rule: momentum
      privacy: {unit: gateway, clipping: adaptive}
      tuning: {server_rate: 0.76, update_clip: 0.45, row_clip: 0.3, ridge: 0.01, averaging: 27, rehearsal: 0}
  gateway unit, denoised-adam, ε = 30:
    job:
      privacy: {unit: gateway, epsilon: 30}
      tuning: {server_rate: 0.032, update_clip: 0.057, row_clip: 0.67, ridge: 0.0012, averaging: 3.5}
