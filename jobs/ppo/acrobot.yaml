env: Acrobot-v1
algorithm: ppo
workers: 2
envs_per_worker: 16
rollout_steps: 128
gamma: 0.99
gae_lambda: 0.94
entropy_weight: 0
learning_rate: 2e-3
critic_learning_rate: 4e-3
momentum: 0.9
schedule: linear
epochs: 4
minibatch_size: 512
clip: 0.2
stop: {steps: 1e6}
