env: Acrobot-v1
algorithm: trpo
workers: 2
envs_per_worker: 8
rollout_steps: 64
gamma: 0.99
gae_lambda: 0.95
entropy_weight: 0
kl_limit: 0.01
critic_learning_rate: 2e-3
epochs: 5
minibatch_size: 128
stop: {steps: 1e5}
