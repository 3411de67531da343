# A method of your own, in a file beside the job. docs/own-methods.md walks through it.
env: CartPole-v1
algorithm: own_method.py:PenalisedPPO
kl_weight: 1.0
workers: 2
stop: {return: 400, steps: 500000}
