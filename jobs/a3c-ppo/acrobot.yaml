env: Acrobot-v1
algorithm: a3c-ppo
gae_lambda: 0.94
rollout_steps: 256
minibatch_size: 512
learning_rate: 2e-3
epochs: 4
schedule: linear
stop: {steps: 1e6}
