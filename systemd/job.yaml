# A job for `ids-server train job.yaml`. Each commented line shows a default or an example.

# Classes to learn, spelled as in the gateways' labels.
#add_classes: [exfiltration]

# The job's total privacy budget for each flow that it uses. Gateways with a lower limit do not participate.
#privacy:
#  epsilon: 1
#  delta: 1e-5

# A round closes when all online gateways have responded. At its timeout, the job fails without the quorum fraction.
#rounds: 20
#round_seconds: 300
#quorum: 0.5
