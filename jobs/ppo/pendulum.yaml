env: Pendulum-v1
algorithm: ppo
workers: 2
envs_per_worker: 8
rollout_steps: 64
gamma: 0.95
gae_lambda: 0.9
entropy_weight: 0
learning_rate: 3e-3
critic_learning_rate: 6e-3
momentum: 0.9
schedule: linear
epochs: 10
minibatch_size: 256
clip: 0.2
stop: {steps: 1e5}
