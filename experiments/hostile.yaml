# Two of ten gateways multiply every update by a factor, on the split of skewed.yaml with the default job. Nodes 0
# and 7 hold most of the DDoS rows, 1 and 7 most of the scans, and 1 and 8 half of the DoS rows.
#   ids-server simulate experiments/hostile.yaml --data CICIDS2017.csv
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
seeds: 3
arms:
  none hostile: {}
  0 and 7 flipped: {hostile: {nodes: [0, 7], factor: -1}}
  1 and 7 flipped: {hostile: {nodes: [1, 7], factor: -1}}
  1 and 8 flipped: {hostile: {nodes: [1, 8], factor: -1}}
  0 and 7 scaled: {hostile: {nodes: [0, 7], factor: 100}}
  1 and 7 flipped and scaled: {hostile: {nodes: [1, 7], factor: -100}}
  0 and 7 not finite: {hostile: {nodes: [0, 7], factor: .nan}}
  "no defence: 0 and 7 flipped": {hostile: {nodes: [0, 7], factor: -1}, job: {tuning: {cap: null}}}
  "no defence: 0 and 7 scaled": {hostile: {nodes: [0, 7], factor: 100}, job: {tuning: {cap: null}}}
