env: HalfCheetah-v5
algorithm: a3c-ppo
workers: 2
envs_per_worker: 12
rollout_steps: 128
epochs: 4
learning_rate: 3e-3
critic_learning_rate: 3e-3
gamma: 0.98
gae_lambda: 0.92
network: {activation: relu, log_std: -1}
stop: {return: 1500, steps: 2e6}
