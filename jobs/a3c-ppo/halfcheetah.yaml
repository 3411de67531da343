env: HalfCheetah-v5
algorithm: a3c-ppo
# With wider first actions, the cheetah often learns to run on its back.
network: {log_std: -1.5}
schedule: linear
stop: {steps: 4e5}
