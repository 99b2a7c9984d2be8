# skewed.yaml on the columns that a live gateway's model reads: no port and no TCP windows, which identify the
# hosts of the data set's lab.
#   ids-server simulate experiments/skewed_portable.yaml --data CICIDS2017.csv
divide_by: 66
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
