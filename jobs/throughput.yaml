# CartPole's own vector environment is so quick that only large batches keep up with it.
env: CartPole-v1
algorithm: a3c
workers: 2
envs_per_worker: 256
rollout_steps: 16
learning_rate: 5e-3
stop: {steps: 1e6}
