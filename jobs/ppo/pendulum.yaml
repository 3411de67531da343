env: Pendulum-v1
algorithm: ppo
workers: 2
envs_per_worker: 8
rollout_steps: 64
gamma: 0.95
gae_lambda: 0.9
entropy_weight: 0
network: {activation: relu, log_std: 0}
learning_rate: 2e-3
critic_learning_rate: 5e-3
momentum: 0.9
schedule: linear
epochs: 6
minibatch_size: 256
clip: 0.2
stop: {steps: 1e5}
