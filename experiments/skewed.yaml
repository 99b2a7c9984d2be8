# Ten gateways with the non-IID partition of Elnakib et al.'s first scenario, the student and the default job.
#   ids-server simulate experiments/skewed.yaml --data CICIDS2017.csv --epsilon 1
columns: all # the paper's inputs, the destination port among them
divide_by: 66
pretraining: {retimed: 1} # so that the model learns DoS from packet features, not only from timing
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
    unanswered: 0.28 # the fraction in the full dataset; a deduplicated sample has too few of these hard rows
  PortScan:
    nodes: [10428, 61374, 30429, 24650, 0, 0, 0, 32049, 0, 0]
    weight: 31761
  # Pretraining includes other attacks, but none of the three evaluated classes.
  DoS GoldenEye: {public: 2000}
  DoS slowloris: {public: 500}
  DoS Slowhttptest: {public: 500}
