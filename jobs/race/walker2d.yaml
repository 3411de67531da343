env: Walker2d-v5
algorithm: a3c-ppo
workers: 2
epochs: 5
network: {log_std: -1}
stop: {return: 1500, steps: 2e6}
