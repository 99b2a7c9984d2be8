# One gateway of ten holds 2,000 rows of FTP-Patator, which pre-training never saw. Two more jobs follow, without
# those rows: one adds another class, and one has only benign rows. The model reads the columns of a live gateway.
#   ids-server simulate experiments/new_attack_ftp.yaml --data CICIDS2017.csv
seeds: 5
pretraining: {steps: 1000, label_smoothing: 0}
labels:
  BENIGN: {public: 2000, weight: 20, jobs: [1, 2, 3], nodes: [600, 600, 600, 600, 600, 600, 600, 600, 600, 600]}
  DDoS: {public: 500, weight: 1}
  DoS Hulk: {public: 500, weight: 1}
  DoS GoldenEye: {public: 500, weight: 1}
  PortScan: {public: 1000, weight: 1}
  SSH-Patator: {public: 500, weight: 1}
  FTP-Patator: {class: ftp-guessing, weight: 1, jobs: [1], nodes: [2000, 0, 0, 0, 0, 0, 0, 0, 0, 0]}
  DoS slowloris: {class: slowloris, weight: 1, jobs: [2], nodes: [0, 0, 0, 0, 0, 2000, 0, 0, 0, 0]}
arms:
  default: {}
  no defence: {job: {tuning: {cap: null}}}
