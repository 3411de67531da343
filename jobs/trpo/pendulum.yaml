env: Pendulum-v1
algorithm: trpo
workers: 2
envs_per_worker: 8
rollout_steps: 64
gamma: 0.95
gae_lambda: 0.9
entropy_weight: 0
kl_limit: 0.005
network: {activation: relu, log_std: 0}
critic_learning_rate: 3e-3
epochs: 8
minibatch_size: 128
stop: {steps: 1e5}
